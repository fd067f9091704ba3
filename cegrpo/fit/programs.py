"""Every large program that a run can compile, with the abstract arguments that it would be given."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AbstractDevice, AbstractMesh, Mesh, NamedSharding

from cegrpo.credit import methods
from cegrpo.fit import temporaries
from cegrpo.rig import Rig
from cegrpo.rows import empty_row
from cegrpo.sampling import inputs, layout, memory
from cegrpo.sampling import programs as sampling
from cegrpo.sampling.cache import empty_cache, specs
from cegrpo.sampling.capacity import DecodeShape
from cegrpo.sampling.drafts import NgramTable
from cegrpo.sampling.tokens import Decoding
from cegrpo.training import rl, step
from cegrpo.training.harvest import harvest_decoding
from cegrpo.training.packing import Batch
from cegrpo.trees import Trunk
from flaxvlm import encoding
from flaxvlm.layers import placed, trained
from flaxvlm.sharding import by_rows, partition

SAMPLING, TRAINING = ("ViT", "layout", "prefill", "decode"), ("step", "update")


@dataclasses.dataclass(frozen=True)
class Program:
    """A jitted function and its arguments.

    Attributes:
        kind: One of SAMPLING or TRAINING. Programs that share a `name` differ only in their bucket.
        rows: With `length`, the bucket. The rows are all those of one call, on all its devices.
        mesh: The one that is set while it runs, if any.
        beside: The arrays that stay on the devices while it runs, and that it is not given.
        temporary_bytes: An estimate of what it takes on each chip beyond its arguments.
    """

    kind: str
    name: str
    rows: int
    length: int
    mesh: Mesh | None
    function: Any
    arguments: tuple[Any, ...]
    beside: tuple[Any, ...]
    temporary_bytes: int

    @property
    def held_bytes(self) -> int:
        """On each chip, before it starts. This is exact."""
        return memory.bytes_per_chip((self.arguments, self.beside))

    @property
    def estimated_bytes(self) -> int:
        return self.held_bytes + self.temporary_bytes

    def lower(self) -> jax.stages.Lowered:
        """For the devices of its mesh."""
        with jax.set_mesh(self.mesh):
            return self.function.lower(*self.arguments)

    def lower_for(self, device: AbstractDevice) -> jax.stages.Lowered:
        """As if each device of its mesh were this one. That needs no compiler, and gives nothing to compile."""
        if self.mesh is None:
            return self.function.trace(*self.arguments).lower(lowering_platforms=(device.platform,))

        def posing(mesh: Any) -> AbstractMesh:
            return AbstractMesh(mesh.axis_sizes, mesh.axis_names, mesh.axis_types, abstract_device=device)

        def moved(leaf: Any) -> Any:
            if isinstance(leaf, jax.ShapeDtypeStruct) and leaf.sharding:
                return leaf.update(sharding=NamedSharding(posing(leaf.sharding.mesh), leaf.sharding.spec))
            return leaf

        with jax.sharding.use_abstract_mesh(posing(self.mesh)):
            traced = self.function.trace(*jax.tree.map(moved, self.arguments))
            return traced.lower(lowering_platforms=(device.platform,))


def blank_trunk(rig: Rig, length: int = 1, image_tokens: int = 0) -> Trunk:
    """Its features take no memory."""
    axes = max(rig.policy.decoder.config.rotary.axes) + 1
    features = np.broadcast_to(np.zeros((), rig.dtype), (image_tokens, *rig.tower.feature_shape))
    return Trunk(np.zeros(length, np.int32), np.zeros((length, axes), np.int32), np.arange(image_tokens), features)


def programs(rig: Rig, stop_ids: int = 2) -> list[Program]:
    """Among those of one name, the largest comes last. `stop_ids` is the number that the tokenizer has."""
    weights = trained(rig.policy)
    count = _array((), jnp.int32, NamedSharding(rig.mesh, jax.P()))
    state = step.State(rig.policy, optax.ScaleByAdamState(count, weights, weights))
    found = [*_sampling(rig, state, stop_ids), *_training(rig, state)]
    if rig.config.rl.steps == 0 or not rig.config.rl.kl:
        return found
    reference = trained(placed(rig.policy, rig.mesh, rig.dtype))  # It stays on the mesh throughout RL.
    return [p if p.function is step.score else dataclasses.replace(p, beside=(reference, *p.beside)) for p in found]


def largest(found: list[Program]) -> list[Program]:
    """The largest bucket of each."""
    return list({program.name: program for program in found}.values())


def _uses(rig: Rig) -> Iterator[tuple[str, int, Decoding]]:
    """Each use of the sampler: its name, its branches and its decoding."""
    config = rig.config
    yield "evaluation", 1, Decoding(config.response.max_tokens)
    if config.rl.steps == 0:
        return
    if methods.needs_pool(config.rl):
        yield "harvest", config.harvest.responses, harvest_decoding(config)
    for use in methods.samplings(config.rl):
        yield use.name, use.branches, rl.decoding(config)


def _sampling(rig: Rig, state: step.State, stop_ids: int) -> Iterator[Program]:
    """RL and validation sample with the whole training state in place."""
    capacity, mesh, config, like = rig.capacity, rig.decoding_mesh, rig.policy.decoder.config, blank_trunk(rig)
    replicas, _, tensor = mesh.devices.shape
    moving = layout.moving(rig.policy, mesh, rig.dtype)
    move = (moving, rig.mesh, mesh, rig.dtype)
    policy = placed(layout.assemble(layout.move.eval_shape(*move), rig.policy), mesh, rig.dtype)
    with jax.set_mesh(mesh):
        cache = empty_cache.eval_shape(config, capacity.pool_pages, capacity.page_tokens, rig.dtype)
        cache = _on(NamedSharding(mesh, specs(cache)[0]), cache)
    # A weight that needs no new copy is both the sampler's argument and a part of the state, and counts once.
    beside = (moving, state.adam, rig.tower)

    def by_replica(own: Any) -> Any:
        return jax.tree.map(lambda x: _array((replicas * len(x), *x.shape[1:]), x.dtype, by_rows(mesh)), own)

    yield from _tower(rig, (state, placed(moving, mesh, rig.dtype), cache))

    if jax.tree.leaves(moving):
        staying, working = _without(state, moving), temporaries.layout_bytes(rig, moving)
        yield Program("layout", "layout", 0, 0, None, layout.move, move, (staying, rig.tower), working)

    # A branch that had to give up its pages is prefilled with all that it has drawn.
    longest = capacity.prefill_length(max(capacity.longest - 2, capacity.prefill_tokens))
    for length in encoding.buckets(longest, capacity.prefill_length(1)):
        row, pages = by_replica(jax.tree.map(lambda x: x[None], inputs.prefill_row([], length, capacity, like)))
        shape = (replicas, tensor, capacity.prefill_image_tokens(length), *rig.tower.feature_shape)
        features = _array(shape, rig.dtype, NamedSharding(mesh, partition(mesh, shape, ("batch", "heads"))))
        arguments: tuple[Any, ...] = (policy, cache, row, features, pages)
        working = memory.prefill_bytes(config, rig.dtype, tensor, length)
        yield Program("prefill", "prefill", replicas, length, mesh, sampling.prefill, arguments, beside, working)

    tables = (_array((config.vocab_size,), bool), _array((stop_ids,), jnp.int32))
    lookups = sampling.Lookups(*tables, NgramTable(capacity.response_tokens).cells)
    shared = _on(NamedSharding(mesh, jax.P()), (lookups, np.int32(0)))
    names: dict[tuple[DecodeShape, Decoding], str] = {}  # Uses with like shapes share one.
    for use, branches, decoding in _uses(rig):
        for bucket in capacity.decode_shapes(branches):
            names.setdefault((bucket, decoding), f"decode ({use})")
    for (bucket, decoding), name in names.items():
        own = inputs.page_table([], capacity, bucket), inputs.slots_of([], capacity, bucket, like.positions.shape[1])
        arguments = (policy, cache, *by_replica(own), *shared, decoding, capacity.pass_settings)
        working = memory.decode_bytes(config, rig.dtype, tensor, dataclasses.replace(capacity, slots=bucket.slots))
        size = (replicas * bucket.slots, capacity.queries)
        yield Program("decode", name, *size, mesh, sampling.decode, arguments, beside, working)


def _tower(rig: Rig, beside: tuple[Any, ...]) -> Iterator[Program]:
    """It runs between a sampler's calls, while the sampler holds its weights and its cache."""
    tower, mesh, images = rig.tower, rig.tower_mesh, rig.config.model.max_image_tokens
    for length in encoding.buckets(images * tower.patches_per_token, encoding.fewest_patches(tower, images)):
        rows = encoding.batch_rows(mesh, length)
        patches = _on(by_rows(mesh), (tower.patch_shapes(rows, length), _array((rows,), jnp.int32)))
        arguments, working = (tower, *patches, rig.dtype), temporaries.tower_bytes(rig, rows, length)
        yield Program("ViT", "ViT", rows, length, mesh, encoding.run_tower, arguments, beside, working)


def _training(rig: Rig, state: step.State) -> Iterator[Program]:
    trainer, gradients = rig.trainer(_array((rig.policy.decoder.config.vocab_size,), bool)), trained(rig.policy)
    totals = _on(NamedSharding(rig.mesh, jax.P()), jax.eval_shape(step.no_sums, None)[1])
    objectives, settings = {"step (SFT and RL)": step.Objective()}, rig.config.rl
    if settings.steps != 0 and (settings.kl or settings.correction_cap):  # Either term makes RL's step another program.
        objectives = {"step (SFT)": step.Objective(), "step (RL)": rl.objective(settings)}
    for shape in sorted(trainer.shapes, key=lambda shape: (shape.rows * shape.length, shape.length)):
        row, size = (
            empty_row(shape.length, shape.image_tokens, blank_trunk(rig)),
            (shape.rows * rig.hosts, shape.length),
        )
        per_token = (np.zeros(shape.length, dtype) for dtype in (np.int32, np.int32, np.float32, np.float32))
        batch = _on(by_rows(rig.mesh), _stacked(size[0], Batch(row, *per_token)))
        logprobs = batch.weights
        for name, objective in objectives.items():
            own = batch._replace(kl_weights=logprobs if objective.kl else None)
            given = ((gradients, totals), rig.policy, own, logprobs, trainer.allowed, objective.terms(first=True))
            given_last = (rig.dtype, trainer.remat, logprobs if objective.kl else None)
            beside, working = (state.adam, rig.tower), temporaries.step_bytes(rig, *size)
            yield Program("step", name, *size, rig.mesh, step.accumulate, (*given, *given_last), beside, working)
            if objective.kl:
                scored = (placed(rig.policy, rig.mesh, rig.dtype), own, trainer.allowed, np.float32(1), rig.dtype)
                beside, working = (trained(state), rig.tower), temporaries.step_bytes(rig, *size, backward=False)
                yield Program("step", "reference", *size, rig.mesh, step.score, scored, beside, working)
    taken, frozen = (trained(state), gradients, np.float32(0), trainer.optimizer), _without(state, gradients).policy
    working = temporaries.update_bytes(rig)
    yield Program("update", "update", 0, 0, rig.mesh, step.update, taken, (frozen, rig.tower), working)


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
