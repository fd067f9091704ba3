"""The training step: gradients summed over micro-batches, then one AdamW update."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Bool

from cegrpo import hosts
from cegrpo.training.losses import PerToken, clipped_loss, likelihood_loss, target_logprobs
from cegrpo.training.packing import Batch, Shape, pack, places
from cegrpo.trees import Tree
from flaxvlm.layers import cast, fill, is_matrix, map_weights, trained
from flaxvlm.model import AnyArray, LanguageModel
from flaxvlm.sharding import by_rows, constrain, host_devices


@dataclasses.dataclass(frozen=True)
class Objective:
    """Weighted likelihood, or with `clip` (below and above 1) the clipped surrogate."""

    temperature: float = 1.0
    clip: tuple[float, float] | None = None

    def terms(self, first: bool) -> "Terms":
        low, high = self.clip or (1, 1)
        return Terms(np.float32(self.temperature), np.float32(low), np.float32(high), np.bool_(first))


class Terms(NamedTuple):
    """An objective as arrays, so that SFT and RL share one program.

    In a batch's `first` update the old policy is the current one. The ratio is then 1, and the surrogate's gradient
    is that of the weighted likelihood.
    """

    temperature: AnyArray
    clip_low: AnyArray
    clip_high: AnyArray
    first: AnyArray


@dataclasses.dataclass(frozen=True)
class AdamW:
    b1: float = 0.9
    b2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0


class State(NamedTuple):
    """The weights and Adam's moments. What trains is float32, and what is frozen has no moments."""

    policy: LanguageModel
    adam: optax.ScaleByAdamState


class Totals(NamedTuple):
    """Over the tokens with a weight. The gap is between the sampler's log-probabilities and the trainer's."""

    loss: Array  # Of the surrogate.
    likelihood_loss: Array
    tokens: Array
    clipped: Array
    gap: Array
    gap_max: Array


_Sums = tuple[LanguageModel, Totals]


@dataclasses.dataclass(frozen=True)
class Trainer:
    """Takes steps on trees.

    Attributes:
        allowed: The tokenizer's mask of ids that may be generated.
        dtype: Of the forward and backward passes.
    """

    mesh: Mesh
    shapes: Sequence[Shape]
    allowed: Bool[np.ndarray, " vocab"]
    dtype: DTypeLike = jnp.float32
    remat: bool = True
    optimizer: AdamW = AdamW()

    def start(self, policy: LanguageModel) -> State:
        """A state that owns `policy`, whose arrays the first step consumes."""
        with jax.set_mesh(self.mesh):
            weights, adam = start(trained(policy))
        return State(fill(weights, policy), adam)

    def step(
        self, state: State, trees: Sequence[Tree], objective: Objective, learning_rate: float, updates: int = 1
    ) -> tuple[State, dict[str, float]]:
        """Takes `updates` optimizer steps on `trees`, or none if there are no trees. Consumes `state`.

        All hosts call this together, and each packs the trees whose trunks it holds. The metrics are the first
        update's, but for the share of clipped tokens, which is the last one's.
        """
        trees = [tree for tree in trees if tree.trunk]
        real = sum(hosts.gather(sum(map(places, trees)), "counting the tokens to train on"))
        if not real:
            return state, {"loss": 0.0, "grad_norm": 0.0, "updates": 0, "non_finite": 0}
        batches = list(pack(trees, self.shapes))
        old_logprobs, history = None, []
        with hosts.together("the update"):
            for _ in range(updates):
                gradients, totals, logprobs = self.gradients(state.policy, batches, objective, old_logprobs)
                old_logprobs = old_logprobs or logprobs
                with jax.set_mesh(self.mesh):
                    new, norms = update(trained(state), gradients, np.float32(learning_rate), self.optimizer)
                state = fill(new, state)
                history.append((totals, norms))
                del gradients  # Before the next update's are made.
            history = jax.device_get(history)
        (first, (grad_norm, update_norm)), (last, _) = history[0], history[-1]
        taken = sum(np.isfinite(norms[0]) for _, norms in history)
        metrics = {
            "loss": first.loss if objective.clip else first.likelihood_loss,
            "grad_norm": grad_norm,
            "update_norm": update_norm,
            "updates": taken,
            "non_finite": updates - taken,
            "tokens/trained": first.tokens,
            "tokens/real_share": real / sum(batch.at.size for batch in batches) / hosts.count(),
        }
        if objective.clip:
            tokens = max(first.tokens, 1)
            metrics |= {"logprob_gap/mean": first.gap / tokens, "logprob_gap/max": first.gap_max}
            metrics["clipped"] = last.clipped / tokens
        return state, {name: np.asarray(value).item() for name, value in metrics.items()}

    def gradients(
        self,
        policy: LanguageModel,
        batches: Sequence[Batch],
        objective: Objective,
        old_logprobs: Sequence[PerToken] | None = None,
    ) -> tuple[LanguageModel, Totals, list[PerToken]]:
        """The gradient and the loss over all batches, and each batch's log-probabilities.

        Without `old_logprobs` the old policy is the current one, and needs no pass of its own.
        """
        logprobs, terms = [], objective.terms(first=not old_logprobs)
        with jax.set_mesh(self.mesh):
            sums = no_sums(trained(policy))
            for index, own_rows in enumerate(batches):
                jax.block_until_ready(sums)  # Or every batch, with its image features, would be on the devices at once.
                batch: Any = jax.make_array_from_process_local_data(by_rows(self.mesh), own_rows)
                old = old_logprobs[index] if old_logprobs else batch.sampled_logprobs  # Unread in a first update.
                sums, new = accumulate(sums, policy, batch, old, self.allowed, terms, self.dtype, self.remat)
                logprobs.append(new)
        return sums[0], sums[1], logprobs


def batch_shapes(mesh: Mesh, row_lengths: Sequence[int], tokens_per_device: int, max_image_tokens: int) -> list[Shape]:
    """One shape for each length of row. A row has room for the largest image, or for a quarter of its length."""
    return [
        Shape(
            rows=max(tokens_per_device // length, 1) * len(host_devices(mesh)) // mesh.shape["tensor"],
            length=length,
            image_tokens=min(max(max_image_tokens, length // 4), length),
        )
        for length in row_lengths
    ]


def _sharded(weights: LanguageModel) -> LanguageModel:
    """Lays out anything shaped like the weights as the weights are. Left to itself, XLA would replicate it."""
    return map_weights(lambda _, param: constrain(param[...], *param.axes), weights)


def _for_compute(policy: LanguageModel, dtype: DTypeLike) -> LanguageModel:
    """Leaves the embeddings in float32. Their gradient adds up each use of a token, which stalls in bfloat16."""
    return fill(
        map_weights(lambda path, p: p[...] if "embed_tokens.weight" in path else None, policy), cast(policy, dtype)
    )


def _zeros(policy: LanguageModel) -> LanguageModel:
    return _sharded(jax.tree.map(lambda array: jnp.zeros(array.shape, jnp.float32), policy))


@functools.partial(jax.jit, donate_argnames="policy")
def start(policy: LanguageModel) -> State:
    adam = optax.ScaleByAdamState(jnp.zeros((), jnp.int32), _zeros(policy), _zeros(policy))
    return State(_sharded(cast(policy, jnp.float32)), adam)


@jax.jit
def no_sums(policy: LanguageModel) -> _Sums:
    zero, none = jnp.zeros(()), jnp.zeros((), jnp.int32)
    return _zeros(policy), Totals(loss=zero, likelihood_loss=zero, tokens=none, clipped=none, gap=zero, gap_max=zero)


@functools.partial(jax.jit, static_argnames=("dtype", "remat"), donate_argnames="sums")
def accumulate(
    sums: _Sums,
    policy: LanguageModel,
    batch: Batch,
    old_logprobs: PerToken,
    allowed: Array,
    terms: Terms,
    dtype: DTypeLike,
    remat: bool,
) -> tuple[_Sums, PerToken]:
    weights = jnp.asarray(batch.weights)

    def loss_of(part: LanguageModel) -> tuple[Array, tuple[PerToken, Array]]:
        logprobs = target_logprobs(_for_compute(fill(part, policy), dtype), batch, allowed, terms.temperature, remat)
        old = jnp.where(terms.first, jax.lax.stop_gradient(logprobs), old_logprobs)
        loss, clipped = clipped_loss(logprobs, old, weights, terms.clip_low, terms.clip_high)
        return loss, (logprobs, clipped)

    (loss, (logprobs, clipped)), gradients = jax.value_and_grad(loss_of, has_aux=True)(trained(policy))
    gap = jnp.where(weights != 0, jnp.abs(logprobs - batch.sampled_logprobs), 0)
    earlier, totals = sums
    totals = Totals(
        loss=totals.loss + loss,
        likelihood_loss=totals.likelihood_loss + likelihood_loss(logprobs, weights),
        tokens=totals.tokens + (weights != 0).sum(),
        clipped=totals.clipped + clipped.sum(),
        gap=totals.gap + gap.sum(),
        gap_max=jnp.maximum(totals.gap_max, gap.max()),
    )
    return (_sharded(optax.tree.add(earlier, gradients)), totals), constrain(logprobs, "batch")


@functools.partial(jax.jit, static_argnames="optimizer", donate_argnames="state")
def update(
    state: State, gradients: LanguageModel, learning_rate: Array, optimizer: AdamW
) -> tuple[State, tuple[Array, Array]]:
    """The next state, and the norms of the gradient and the update. A non-finite gradient changes nothing."""
    norm = optax.tree.norm(gradients)
    gradients = optax.tree.scale(jnp.minimum(1, optimizer.max_grad_norm / norm), gradients)
    directions, adam = optax.scale_by_adam(optimizer.b1, optimizer.b2, optimizer.epsilon).update(gradients, state.adam)
    decay = map_weights(lambda _, p: optimizer.weight_decay * is_matrix(p) * p[...], state.policy)
    updates = optax.tree.scale(-learning_rate, optax.tree.add(directions, decay))
    policy, adam = optax.tree.where(jnp.isfinite(norm), State(optax.apply_updates(state.policy, updates), adam), state)
    state = State(_sharded(policy), adam._replace(mu=_sharded(adam.mu), nu=_sharded(adam.nu)))
    return state, (norm, optax.tree.norm(updates))
