"""Weights, and trees of them: choosing some, casting them, and placing them on a mesh.

A module is built abstract: its weights have shapes and logical axes, but no memory until they are loaded. `stack`
gives a module a leading layer axis to scan over. A model computes in the dtype that it was `cast` to.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from flaxvlm.sharding import Axes, partition

Stack = tuple[int, ...]
T = TypeVar("T")


def weight(shape: tuple[int, ...], axes: Axes, stack: Stack = ()) -> nnx.Param:
    """An abstract weight with one logical axis name, or None, for each dimension."""
    abstract = jax.ShapeDtypeStruct(stack + shape, jnp.float32)
    return nnx.Param(abstract, axes=(None,) * len(stack) + axes, stacked=bool(stack), frozen=False)


def map_weights(function: Callable[[str, nnx.Param], Any], tree: T) -> T:
    """Replaces each weight's value by `function(dotted path, weight)`. A value of None is a gap, and stays one."""

    def apply(path: tuple[Any, ...], node: Any) -> Any:
        if not _is_weight(node) or node.get_value() is None:
            return node
        value = function(jax.tree_util.keystr(path, simple=True, separator="."), node)
        return jax.tree.map(lambda _: value, node)

    return jax.tree.map_with_path(apply, tree, is_leaf=_is_weight)


def select(keep: Callable[[nnx.Param], bool], tree: T) -> T:
    """`tree` with a gap for each weight that is not kept."""
    return map_weights(lambda _, param: param.get_value() if keep(param) else None, tree)


def trainable(tree: T) -> T:
    return select(lambda param: not param.frozen, tree)


def merge(part: T, whole: T) -> T:
    """`part`, with its gaps taken from `whole`."""

    def choose(own: Any, other: Any) -> Any:
        return other if _is_weight(own) and own.get_value() is None else own

    return jax.tree.map(choose, part, whole, is_leaf=_is_weight)


def unstack(tree: T) -> list[T]:
    """Each layer of a stacked module, as a module of its own."""

    def layer(index: int) -> T:
        def take(param: nnx.Param) -> nnx.Param:
            return nnx.Param(param[index], axes=param.axes[1:], stacked=False, frozen=param.frozen)

        return jax.tree.map(take, tree, is_leaf=_is_weight)

    return [layer(index) for index in range(len(jax.tree.leaves(tree)[0]))]


def _is_weight(node: Any) -> bool:
    return isinstance(node, nnx.Param)


def is_matrix(param: nnx.Param) -> bool:
    return len(param.shape) - param.stacked > 1


def sharding_of(param: nnx.Param, mesh: Mesh) -> NamedSharding:
    """Where a weight belongs on the mesh."""
    return NamedSharding(mesh, partition(mesh, param.shape, param.axes))


def shardings(tree: T, mesh: Mesh) -> T:
    """`tree` with a sharding in place of each weight."""
    return map_weights(lambda _, param: sharding_of(param, mesh), tree)


def abstract_sharded(tree: T, mesh: Mesh, dtype: DTypeLike = jnp.float32) -> T:
    """The abstract form that `tree` has on a mesh once it is cast."""
    return map_weights(
        lambda _, p: jax.ShapeDtypeStruct(p.shape, cast_dtype(p, dtype), sharding=sharding_of(p, mesh)), tree
    )


def cast_dtype(param: nnx.Param, dtype: DTypeLike) -> DTypeLike:
    """A frozen matrix stays as it is stored, and is converted where it is used, a layer at a time."""
    return param.dtype if param.frozen and is_matrix(param) else dtype


def cast(tree: T, dtype: DTypeLike) -> T:
    """`tree`, ready to compute in `dtype`."""
    return map_weights(lambda _, param: param[...].astype(cast_dtype(param, dtype)), tree)
