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

from cegrpo.credit import methods
from cegrpo.rig import Rig
from cegrpo.rows import empty_row
from cegrpo.sampling import layout
from cegrpo.sampling import programs as sampling
from cegrpo.sampling.forward import best_way
from cegrpo.sampling.requests import Request
from cegrpo.sampling.sampler import Capacity
from cegrpo.sampling.schedule import Schedule
from cegrpo.sampling.tokens import Decoding
from cegrpo.training import rl, step
from cegrpo.training.harvest import harvest_decoding
from cegrpo.training.packing import Batch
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
    sampled, stepped = list(_sampling(rig, state)), list(_training(rig, state))
    if not _has_reference(rig):
        return sampled + stepped
    reference = trained(placed(rig.policy, rig.mesh, rig.dtype))  # It stays on the mesh throughout RL.
    return [
        p if p.function is step.score else dataclasses.replace(p, beside=(reference, *p.beside))
        for p in sampled + stepped
    ]


def _has_reference(rig: Rig) -> bool:
    return rig.config.rl.steps != 0 and rig.config.rl.kl > 0


def _uses(rig: Rig) -> Iterator[tuple[str, int, Decoding, list[tuple[int, int]], bool]]:
    """Each use of the sampler: its name, branches and decoding, the shapes of its table, and whether it keeps."""
    config = rig.config
    prompt, response, pool = config.prompt.max_tokens, config.response.max_tokens, methods.needs_pool(config.rl)

    def tables(capacity: Capacity, branches: int, longest: int) -> list[tuple[int, int]]:
        return sorted({capacity.table_shape(branches, min(n, longest)) for n in encoding.buckets(longest, 1)})

    yield "evaluation", 1, Decoding(response), tables(rig.capacity, 1, prompt - 1), False
    if config.rl.steps == 0:
        return
    if pool:
        branches = config.harvest.responses
        yield "harvest", branches, harvest_decoding(config), tables(rig.capacity, branches, prompt - 1), False
    capacity, prefixed = rig.rl_capacity, prompt + int(config.harvest.max_prefix_share * response) * pool - 1
    for name, branches, forks, keeps in methods.samplings(config.rl):
        forked = [capacity.table_shape(branches, capacity.fork_length(response))]
        shapes = forked if forks or keeps else tables(capacity, branches, prefixed)
        yield name, branches, rl.decoding(config), shapes, forks or keeps


def _sampling(rig: Rig, state: step.State) -> Iterator[Program]:
    """RL and validation sample with the whole training state in place."""
    config, capacity, tower = rig.config, rig.capacity, rig.tower
    everywhere, here = layout.decoding_meshes(rig.policy)
    policy, moving = placed(rig.policy, here, rig.dtype), layout.moving(rig.policy, everywhere, rig.dtype)
    copy = placed(moving, here, rig.dtype)
    # A weight that needs no new copy is both the sampler's argument and a part of the state, and counts once.
    rest = (_without(state, _without(state, moving).policy), tower)

    def cache(rows: int, length: int) -> Any:
        shapes = jax.eval_shape(lambda policy: sampling.empty_cache(policy, rows, length), policy)
        return _on(NamedSharding(here, partition(here, shapes.keys.shape, (None, None, "heads"))), shapes)

    uses, whole = list(_uses(rig)), NamedSharding(here, jax.P())
    longest = max(length for *_, tables, _ in uses for _, length in tables)
    prefills = sorted({capacity.prefill_shape(n) for n in encoding.buckets(longest, 1)}, key=lambda shape: shape[1])
    vocabulary = _array((policy.decoder.config.vocab_size,), bool, whole)
    way = best_way(policy, here, capacity.slots)

    decodes: dict[Any, Program] = {}  # Uses with like shapes share one.
    held: dict[int, list[Any]] = {}  # By a prefill's length: the caches that can be there, its own last output too.
    for use, branches, decoding, tables, keeps in uses:
        kept = cache(1, capacity.kept_tokens) if keeps else None
        for rows, length in tables:
            books = Schedule([Request(blank_trunk(rig), branches)], capacity.slots, rows, decoding.max_new_tokens)
            trunks, suffixes = cache(rows, length), cache(capacity.slots, decoding.max_new_tokens)
            fitting = [shape for shape in prefills if shape[1] <= encoding.bucket(length)]
            waiting = max((cache(*shape[:2]) for shape in fitting), key=bytes_per_chip)
            for _, prefilled, _ in fitting:
                held.setdefault(prefilled, []).append((trunks, suffixes, waiting, kept))
            arguments: Any = (policy, trunks, _on(whole, books.table), suffixes, _on(whole, books.slots))
            arguments += (vocabulary, vocabulary, _on(whole, books.floor), {}, decoding, capacity.chunk, way)
            name, beside = f"decode ({use})", (*rest, waiting, kept)
            program = Program("decode", name, capacity.slots, length, here, sampling.decode, arguments, beside)
            decodes.setdefault((branches, decoding, rows, length, keeps), program)

    # The tower runs between a sampler's calls, and the sampler holds on to its caches meanwhile.
    idle = max(((*caches[:2], caches[3]) for each in held.values() for caches in each), key=bytes_per_chip)
    images = config.model.max_image_tokens
    for length in encoding.buckets(images * tower.patches_per_token, encoding.fewest_patches(tower, images)):
        rows = encoding.batch_rows(rig.host_mesh, length)
        inputs = _on(by_rows(rig.host_mesh), (tower.patch_shapes(rows, length), _array((rows,), jnp.int32)))
        arguments = (tower, *inputs, rig.dtype)
        yield Program("ViT", "ViT", rows, length, rig.host_mesh, encoding.run_tower, arguments, (state, copy, idle))

    if jax.tree.leaves(moving):
        arguments = (moving, rig.mesh, everywhere, rig.dtype)
        yield Program("layout", "layout", 0, 0, None, layout.move, arguments, (_without(state, moving), tower))

    yield from decodes.values()
    for rows, length, image_tokens in prefills:
        arguments = (policy, _on(whole, _stacked(rows, empty_row(length, image_tokens, blank_trunk(rig)))), False)
        caches = max(held[length], key=bytes_per_chip)
        yield Program("prefill", "prefill", rows, length, here, sampling.prefill, arguments, (*rest, caches))


def _training(rig: Rig, state: step.State) -> Iterator[Program]:
    trainer = rig.trainer(_array((rig.policy.decoder.config.vocab_size,), bool))
    gradients, hosts = trained(rig.policy), rig.mesh.size // rig.host_mesh.size
    totals = _on(NamedSharding(rig.mesh, jax.P()), jax.eval_shape(step.no_sums, None)[1])
    objectives, settings = {"step (SFT and RL)": step.Objective()}, rig.config.rl
    if settings.steps != 0 and (settings.kl or settings.correction_cap):  # Either term makes RL's step another program.
        objectives = {"step (SFT)": step.Objective(), "step (RL)": rl.objective(settings)}
    for shape in sorted(trainer.shapes, key=lambda shape: (shape.rows * shape.length, shape.length)):
        row = empty_row(shape.length, shape.image_tokens, blank_trunk(rig))
        per_token = (np.zeros(shape.length, dtype) for dtype in (np.int32, np.int32, np.float32, np.float32))
        batch = _on(by_rows(rig.mesh), _stacked(shape.rows * hosts, Batch(row, *per_token)))
        size, beside, logprobs = (shape.rows * hosts, shape.length, rig.mesh), (state.adam, rig.tower), batch.weights
        for name, objective in objectives.items():
            own = batch._replace(kl_weights=logprobs if objective.kl else None)
            given = ((gradients, totals), rig.policy, own, logprobs, trainer.allowed, objective.terms(first=True))
            last = (rig.dtype, trainer.remat, logprobs if objective.kl else None)
            yield Program("step", name, *size, step.accumulate, (*given, *last), beside)
            if objective.kl:
                scored = (placed(rig.policy, rig.mesh, rig.dtype), own, trainer.allowed, np.float32(1), rig.dtype)
                yield Program("step", "reference", *size, step.score, scored, (trained(state), rig.tower))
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
