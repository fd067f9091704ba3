"""Every large program that a run can compile, with the abstract arguments that it would be given."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractDevice, AbstractMesh, Mesh, NamedSharding

from cegrpo.sampling import inputs, memory, reshard
from cegrpo.sampling import programs as sampling
from cegrpo.sampling.config import DecodeShape
from cegrpo.sampling.drafts import NgramTable
from cegrpo.sampling.kv_cache import empty_cache, specs
from cegrpo.sampling.logits import SamplingParams
from cegrpo.sampling.rows import empty_row
from cegrpo.stages import settings
from cegrpo.stages.setup import Setup
from cegrpo.tools.fit import temporaries
from cegrpo.training import optimizer, step
from cegrpo.training.losses import Earlier, LossConfig, inspect_loss
from cegrpo.training.optimizer import TrainState
from cegrpo.training.packing import Batch
from cegrpo.types import Trunk
from flaxvlm import vision
from flaxvlm.params import abstract_sharded, map_weights, sharding_of, trainable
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


def blank_trunk(setup: Setup, length: int = 1, image_tokens: int = 0) -> Trunk:
    """Its features take no memory."""
    axes = max(setup.policy.decoder.config.rotary.axes) + 1
    features = np.broadcast_to(np.zeros((), setup.dtype), (image_tokens, *setup.tower.feature_shape))
    return Trunk(np.zeros(length, np.int32), np.zeros((length, axes), np.int32), np.arange(image_tokens), features)


def programs(setup: Setup, stop_ids: int = 2) -> list[Program]:
    """Among those of one name, the largest comes last. `stop_ids` is the number that the tokenizer has."""
    state = _abstract_state(setup)
    found = [*_sampling(setup, state, stop_ids), *_training(setup, state)]
    if setup.config.rl.steps == 0 or not setup.config.rl.kl:
        return found
    reference = trainable(
        abstract_sharded(setup.policy, setup.mesh, setup.dtype)
    )  # It stays on the mesh throughout RL.
    return [p if p.name == "reference" else dataclasses.replace(p, beside=(reference, *p.beside)) for p in found]


def largest(found: list[Program]) -> list[Program]:
    """The largest bucket of each."""
    return list({program.name: program for program in found}.values())


def _uses(setup: Setup) -> Iterator[tuple[str, int, SamplingParams]]:
    """Each use of the sampler: its name, its branches and its decoding."""
    config = setup.config
    yield "evaluation", 1, SamplingParams(config.response.max_tokens)
    if config.rl.steps == 0:
        return
    method, params = settings.method_of(config), settings.rl_params(config)
    if method.uses_pool:
        yield "harvest", config.harvest.responses, settings.harvest_params(config)
    yield "RL", config.rl.group_size, params
    for branches in sorted({settings.fork_samples(config), *method.other_sizes} - {0}):
        yield f"RL, groups of {branches}", branches, params


def _sampling(setup: Setup, state: TrainState, stop_ids: int) -> Iterator[Program]:
    """RL and validation sample with the whole training state in place."""
    sizes, mesh, config, like = (
        setup.sampler_config,
        setup.decoding_mesh,
        setup.policy.decoder.config,
        blank_trunk(setup),
    )
    replicas, _, tensor = mesh.devices.shape
    moving = reshard.moving(setup.policy, mesh, setup.dtype)
    move = (moving, setup.mesh, mesh, setup.dtype)
    policy = abstract_sharded(reshard.assemble(reshard.reshard.eval_shape(*move), setup.policy), mesh, setup.dtype)
    with jax.set_mesh(mesh):
        cache = empty_cache.eval_shape(config, sizes.pool_pages, sizes.page_tokens, setup.dtype)
        cache = _on(NamedSharding(mesh, specs(cache)[0]), cache)
    # A weight that needs no new copy is both the sampler's argument and a part of the state, and counts once.
    beside = (moving, state.optimizer, setup.tower)

    def by_replica(own: Any) -> Any:
        return jax.tree.map(lambda x: _array((replicas * len(x), *x.shape[1:]), x.dtype, by_rows(mesh)), own)

    yield from _tower(setup, (state, abstract_sharded(moving, mesh, setup.dtype), cache))

    if jax.tree.leaves(moving):
        staying, working = _without(state, moving), temporaries.layout_bytes(setup, moving)
        yield Program("layout", "layout", 0, 0, None, reshard.reshard, move, (staying, setup.tower), working)

    # A branch that had to give up its pages is prefilled with all that it has drawn.
    longest = sizes.prefill_length(max(sizes.longest - 2, sizes.prefill_tokens))
    for length in vision.buckets(longest, sizes.prefill_length(1)):
        row, pages = by_replica(jax.tree.map(lambda x: x[None], inputs.prefill_row([], length, sizes, like)))
        shape = (replicas, tensor, sizes.prefill_image_tokens(length), *setup.tower.feature_shape)
        features = _array(shape, setup.dtype, NamedSharding(mesh, partition(mesh, shape, ("batch", "heads"))))
        arguments: tuple[Any, ...] = (policy, cache, row, features, pages)
        working = memory.prefill_bytes(config, setup.dtype, tensor, length)
        yield Program("prefill", "prefill", replicas, length, mesh, sampling.prefill, arguments, beside, working)

    tables = (_array((config.vocab_size,), bool), _array((stop_ids,), jnp.int32))
    lookups = sampling.Lookups(*tables, NgramTable(sizes.response_tokens).cells)
    shared = _on(NamedSharding(mesh, jax.P()), (lookups, np.int32(0)))
    names: dict[tuple[DecodeShape, SamplingParams], str] = {}  # Uses with like shapes share one.
    for use, branches, decoding in _uses(setup):
        for bucket in sizes.decode_shapes(branches):
            names.setdefault((bucket, decoding), f"decode ({use})")
    for (bucket, decoding), name in names.items():
        own = inputs.page_table([], sizes, bucket), inputs.slots_of([], sizes, bucket, like.positions.shape[1])
        arguments = (policy, cache, *by_replica(own), *shared, decoding, sizes.pass_settings)
        working = memory.decode_bytes(config, setup.dtype, tensor, dataclasses.replace(sizes, slots=bucket.slots))
        size = (replicas * bucket.slots, sizes.queries)
        yield Program("decode", name, *size, mesh, sampling.decode, arguments, beside, working)


def _tower(setup: Setup, beside: tuple[Any, ...]) -> Iterator[Program]:
    """It runs between a sampler's calls, while the sampler holds its weights and its cache."""
    tower, mesh, images = setup.tower, setup.tower_mesh, setup.config.model.max_image_tokens
    for length in vision.buckets(images * tower.patches_per_token, vision.fewest_patches(tower, images)):
        rows = vision.batch_rows(mesh, length)
        patches = _on(by_rows(mesh), (tower.patch_shapes(rows, length), _array((rows,), jnp.int32)))
        arguments, working = (tower, *patches, setup.dtype), temporaries.tower_bytes(setup, rows, length)
        yield Program("ViT", "ViT", rows, length, mesh, vision.run_tower, arguments, beside, working)


def _abstract_state(setup: Setup) -> TrainState:
    """The optimizer's state lies as the weights that it belongs to, and the rest of it on every chip."""
    with jax.set_mesh(setup.mesh):
        state = optimizer.start.eval_shape(trainable(setup.policy), settings.optimizer_of(setup.config))
    whole = _on(NamedSharding(setup.mesh, jax.P()), state.optimizer)
    return TrainState(
        setup.policy, map_weights(lambda _, p: _array(p.shape, p.dtype, sharding_of(p, setup.mesh)), whole)
    )


def _training(setup: Setup, state: TrainState) -> Iterator[Program]:
    trainer, gradients = setup.trainer(_array((setup.policy.decoder.config.vocab_size,), bool)), trainable(setup.policy)
    for shape in sorted(trainer.shapes, key=lambda shape: (shape.rows * shape.length, shape.length)):
        size = (shape.rows * setup.hosts, shape.length)
        whole, real = np.zeros(shape.length, np.int32), np.zeros(shape.length, np.float32)
        row = Batch(
            empty_row(shape.length, shape.image_tokens, blank_trunk(setup)), whole, whole, real, real, real, whole
        )
        batch = _on(by_rows(setup.mesh), _stacked(size[0], row))
        for name, loss in _losses(setup).items():
            uses_sequences = inspect_loss(loss.function).uses_sequences
            metrics = _on(NamedSharding(setup.mesh, jax.P()), step.zero_sums.eval_shape(None, loss.function)[1])
            earlier = Earlier(
                batch.weights, batch.weights if loss.kl else None, batch.weights if uses_sequences else None
            )
            given = (
                (gradients, metrics),
                setup.policy,
                batch,
                earlier,
                trainer.allowed,
                loss.params(first_update=True),
            )
            arguments: tuple[Any, ...] = (*given, loss.function, setup.dtype, trainer.remat)
            beside, working = (state.optimizer, setup.tower), temporaries.step_bytes(setup, *size)
            yield Program("step", name, *size, setup.mesh, step.accumulate, arguments, beside, working)

            forward = (batch, trainer.allowed, np.float32(1), setup.dtype)
            working = temporaries.step_bytes(setup, *size, backward=False)
            if loss.kl:
                arguments = (abstract_sharded(setup.policy, setup.mesh, setup.dtype), *forward)
                beside = (trainable(state), setup.tower)
                yield Program("step", "reference", *size, setup.mesh, step.compute_logprobs, arguments, beside, working)
            if uses_sequences and setup.config.rl.updates_per_batch > 1:
                arguments, beside = (setup.policy, *forward), (state.optimizer, setup.tower)
                yield Program("step", "ratios", *size, setup.mesh, step.compute_logprobs, arguments, beside, working)
    taken, frozen = (trainable(state), gradients, np.float32(0), trainer.optimizer), _without(state, gradients).policy
    working = temporaries.update_bytes(setup)
    yield Program("update", "update", 0, 0, setup.mesh, optimizer.update, taken, (frozen, setup.tower), working)


def _losses(setup: Setup) -> dict[str, LossConfig]:
    """By the name of their program. SFT and RL share one unless RL has a term or a loss of its own."""
    sft = LossConfig()
    rl = sft if setup.config.rl.steps == 0 else settings.rl_loss(setup.config)
    if rl.kl or rl.correction_cap or rl.function is not sft.function:
        return {"step (SFT)": sft, "step (RL)": rl}
    return {"step (SFT and RL)": sft}


def _without(state: TrainState, part: Any) -> TrainState:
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
