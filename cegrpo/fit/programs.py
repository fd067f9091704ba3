"""Every large program that a run can compile, with the abstract arguments that it would be given."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding

from cegrpo.rig import Rig
from cegrpo.rows import empty_row
from cegrpo.sampling import layout
from cegrpo.sampling import programs as sampling
from cegrpo.sampling.requests import Request
from cegrpo.sampling.schedule import Schedule
from cegrpo.sampling.tokens import Decoding
from cegrpo.training import step
from cegrpo.training.harvest import harvest_decoding
from cegrpo.training.packing import Batch
from cegrpo.training.rl import rollout_decoding
from cegrpo.trees import Trunk
from flaxvlm import encoding
from flaxvlm.layers import placed, trained
from flaxvlm.sharding import by_rows, partition


@dataclasses.dataclass(frozen=True)
class Program:
    """A jitted function and its arguments.

    Attributes:
        kind: ViT, layout, prefill, decode, step or update. Programs that share a `name` differ only in their bucket.
        rows: With `length`, the bucket. The rows are all those of one call, on all its devices.
        beside: The arrays that stay on the devices while it runs, and that it is not given.
    """

    kind: str
    name: str
    rows: int
    length: int
    mesh: Mesh | None
    function: Any
    arguments: tuple[Any, ...]
    beside: tuple[Any, ...]

    def lower(self) -> jax.stages.Lowered:
        with jax.set_mesh(self.mesh):
            return self.function.lower(*self.arguments)


def bytes_per_chip(tree: Any) -> int:
    """Of the abstract arrays in a tree. One with no sharding is whole on every chip."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.ShapeDtypeStruct)]
    return sum(math.prod(x.sharding.shard_shape(x.shape) if x.sharding else x.shape) * x.dtype.itemsize for x in arrays)


def blank_trunk(rig: Rig, length: int = 1, image_tokens: int = 0) -> Trunk:
    axes = max(rig.policy.decoder.config.rotary.axes) + 1
    features = np.zeros((image_tokens, *rig.tower.feature_shape), rig.dtype)
    return Trunk(np.zeros(length, np.int32), np.zeros((length, axes), np.int32), np.arange(image_tokens), features)


def programs(rig: Rig) -> list[Program]:
    """Among those of one name, the largest comes last."""
    weights = trained(rig.policy)
    count = _array((), jnp.int32, NamedSharding(rig.mesh, jax.P()))
    state = step.State(rig.policy, optax.ScaleByAdamState(count, weights, weights))
    return [*_sampling(rig, state), *_training(rig, state)]


def _sampling(rig: Rig, state: step.State) -> Iterator[Program]:
    """RL and validation sample with the whole training state in place."""
    config, capacity, tower = rig.config, rig.capacity, rig.tower
    everywhere, here = layout.decoding_meshes(rig.policy)
    policy, moving = placed(rig.policy, here, rig.dtype), layout.moving(rig.policy, everywhere, rig.dtype)
    copy = placed(moving, here, rig.dtype)
    # A weight that needs no new copy is both the sampler's argument and a part of the state, and counts once.
    rest = (_without(state, _without(state, moving).policy), tower)

    images = config.model.max_image_tokens
    for length in encoding.buckets(images * tower.patches_per_token, encoding.fewest_patches(tower, images)):
        rows = encoding.batch_rows(rig.host_mesh, length)
        inputs = _on(by_rows(rig.host_mesh), (tower.patch_shapes(rows, length), _array((rows,), jnp.int32)))
        arguments = (tower, *inputs, rig.dtype)
        yield Program("ViT", "ViT", rows, length, rig.host_mesh, encoding.run_tower, arguments, (state, copy))

    if jax.tree.leaves(moving):
        arguments = (moving, rig.mesh, everywhere, rig.dtype)
        yield Program("layout", "layout", 0, 0, None, layout.move, arguments, (_without(state, moving), tower))

    def cache(rows: int, length: int) -> Any:
        shapes = jax.eval_shape(lambda policy: sampling.empty_cache(policy, rows, length), policy)
        return _on(NamedSharding(here, partition(here, shapes.keys.shape, (None, None, "heads"))), shapes)

    prompt = config.prompt.max_tokens
    longest = prompt + int(config.harvest.max_prefix_share * config.response.max_tokens) * bool(config.rl.prefix_share)
    uses = [("evaluation", 1, Decoding(config.response.max_tokens), prompt)]
    if config.rl.steps != 0:
        uses += [("harvest", config.harvest.responses, harvest_decoding(config), prompt)] * bool(config.rl.prefix_share)
        uses += [("RL", config.rl.group_size, rollout_decoding(config), longest)]
    prefills = sorted({capacity.prefill_shape(n) for n in encoding.buckets(uses[-1][3] - 1, 1)}, key=lambda s: s[1])
    vocabulary = _array((policy.decoder.config.vocab_size,), bool)

    held: dict[int, list[Any]] = {}  # By a prefill's length: the caches that can be there, its own last output too.
    for use, branches, decoding, limit in uses:
        for rows, length in sorted({capacity.table_shape(branches, n) for n in encoding.buckets(limit - 1, 1)}):
            books = Schedule([Request(blank_trunk(rig), branches)], capacity.slots, rows, decoding.max_new_tokens)
            trunks, suffixes = cache(rows, length), cache(capacity.slots, decoding.max_new_tokens)
            fitting = [shape for shape in prefills if shape[1] <= length]
            waiting = max((cache(*shape[:2]) for shape in fitting), key=bytes_per_chip)
            for _, prefilled, _ in fitting:
                held.setdefault(prefilled, []).append((trunks, suffixes, waiting))
            arguments = (policy, trunks, books.table, suffixes, books.slots, vocabulary, vocabulary)
            arguments += (decoding, capacity.chunk)
            name, beside = f"decode ({use})", (*rest, waiting)
            yield Program("decode", name, capacity.slots, length, here, sampling.decode, arguments, beside)
    for rows, length, image_tokens in prefills:
        arguments = (policy, _stacked(rows, empty_row(length, image_tokens, blank_trunk(rig))))
        beside = (*rest, max(held[length], key=bytes_per_chip))
        yield Program("prefill", "prefill", rows, length, here, sampling.prefill, arguments, beside)


def _training(rig: Rig, state: step.State) -> Iterator[Program]:
    trainer = rig.trainer(_array((rig.policy.decoder.config.vocab_size,), bool))
    gradients, hosts = trained(rig.policy), rig.mesh.size // rig.host_mesh.size
    totals = _on(NamedSharding(rig.mesh, jax.P()), jax.eval_shape(step.no_sums, None)[1])
    for shape in sorted(trainer.shapes, key=lambda shape: (shape.rows * shape.length, shape.length)):
        row = empty_row(shape.length, shape.image_tokens, blank_trunk(rig))
        per_token = (np.zeros(shape.length, dtype) for dtype in (np.int32, np.int32, np.float32, np.float32))
        batch = _on(by_rows(rig.mesh), _stacked(shape.rows * hosts, Batch(row, *per_token)))
        arguments = ((gradients, totals), rig.policy, batch, batch.sampled_logprobs, trainer.allowed)
        given = (*arguments, step.Objective().terms(first=True), rig.dtype, trainer.remat)
        name, beside = "step (SFT and RL)", (state.adam, rig.tower)
        yield Program("step", name, shape.rows * hosts, shape.length, rig.mesh, step.accumulate, given, beside)
    taken = (trained(state), gradients, np.float32(0), trainer.optimizer)
    yield Program(
        "update", "update", 0, 0, rig.mesh, step.update, taken, (_without(state, gradients).policy, rig.tower)
    )


def _without(state: step.State, part: Any) -> step.State:
    """The state, less those weights of its policy that `part` has."""
    policy = jax.tree.map(lambda own, other: other if own is None else None, part, state.policy, is_leaf=_is_gap)
    return state._replace(policy=policy)


def _is_gap(node: Any) -> bool:
    return node is None


def _array(shape: tuple[int, ...], dtype: Any, sharding: NamedSharding | None = None) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def _on(sharding: NamedSharding, tree: Any) -> Any:
    return jax.tree.map(lambda array: _array(array.shape, array.dtype, sharding), tree)


def _stacked(rows: int, row: Any) -> Any:
    return jax.tree.map(lambda array: _array((rows, *array.shape), array.dtype), row)
