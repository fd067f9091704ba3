"""Weights and the smallest modules.

A module is built abstract: its weights have shapes and logical axes, but no memory until they are loaded. `stack`
gives a module a leading layer axis to scan over. Matrices are [out, in], as in Hugging Face files. A module computes
in the dtype of its weights.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from flaxvlm.sharding import Axes, partition

Stack = tuple[int, ...]
T = TypeVar("T")


def weight(shape: tuple[int, ...], axes: Axes, stack: Stack = ()) -> nnx.Param:
    """An abstract weight with one logical axis name, or None, for each dimension."""
    abstract = jax.ShapeDtypeStruct(stack + shape, jnp.float32)
    return nnx.Param(abstract, axes=(None,) * len(stack) + axes, stacked=bool(stack))


def map_weights(function: Callable[[str, nnx.Param], Any], tree: T) -> T:
    """Replaces each weight's value by `function(dotted path, weight)`."""

    def apply(path: tuple[Any, ...], param: nnx.Param) -> nnx.Param:
        value = function(jax.tree_util.keystr(path, simple=True, separator="."), param)
        return jax.tree.map(lambda _: value, param)

    return jax.tree.map_with_path(apply, tree, is_leaf=lambda node: isinstance(node, nnx.Param))


def sharding_of(param: nnx.Param, mesh: Mesh) -> NamedSharding:
    """Where a weight belongs on the mesh."""
    return NamedSharding(mesh, partition(mesh, param.shape, param.axes))


def shardings(tree: T, mesh: Mesh) -> T:
    """`tree` with a sharding in place of each weight."""
    return map_weights(lambda _, param: sharding_of(param, mesh), tree)


def cast(tree: T, dtype: DTypeLike) -> T:
    """`tree` with all weights in `dtype`."""
    return jax.tree.map(lambda array: array.astype(dtype), tree)


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, axes: Axes, stack: Stack = (), bias: bool = False) -> None:
        self.weight = weight((outputs, inputs), axes, stack)
        self.bias = weight((outputs,), axes[:1], stack) if bias else None

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        y = jnp.einsum("...i,oi->...o", x, self.weight[...])
        return y if self.bias is None else y + self.bias[...]


class Table(nnx.Module):
    def __init__(self, rows: int, width: int, axes: Axes) -> None:
        self.weight = weight((rows, width), axes)


class RMSNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float, stack: Stack = ()) -> None:
        self.weight = weight((width,), (None,), stack)
        self.epsilon = epsilon

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        wide = x.astype(jnp.float32)
        normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + self.epsilon)
        return normed.astype(x.dtype) * self.weight[...]


class LayerNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float, stack: Stack = ()) -> None:
        self.weight = weight((width,), (None,), stack)
        self.bias = weight((width,), (None,), stack)
        self.epsilon = epsilon

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        wide = x.astype(jnp.float32)
        wide -= wide.mean(-1, keepdims=True)
        normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + self.epsilon)
        return (normed * self.weight[...] + self.bias[...]).astype(x.dtype)
