"""The training step: gradients summed over micro-batches, then one update. It asks no other host anything."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Bool

from cegrpo.training.logprobs import chunked_logprobs, head_gradients, hidden_states
from cegrpo.training.losses import Earlier, Loss, LossConfig, LossMetrics, LossParams, PerToken, inspect_loss
from cegrpo.training.optimizer import Optimizer, TrainState, sharded, start, update, zeros_like
from cegrpo.training.packing import Batch, BatchShape
from flaxvlm.model import LanguageModel
from flaxvlm.params import cast, map_weights, merge, trainable
from flaxvlm.sharding import by_rows, constrain, own_rows

Sums = tuple[LanguageModel, LossMetrics]  # The gradient so far, and the metrics.


@dataclasses.dataclass(frozen=True)
class Trainer:
    """Takes steps on packed batches. All hosts call it together, each with as many batches of its own rows.

    Attributes:
        allowed: The tokenizer's mask of ids that may be generated.
        dtype: Of the forward and backward passes.
    """

    mesh: Mesh
    shapes: Sequence[BatchShape]
    allowed: Bool[np.ndarray, " vocab"]
    dtype: DTypeLike = jnp.float32
    remat: bool = True
    optimizer: Optimizer = dataclasses.field(default_factory=Optimizer)

    def start(self, policy: LanguageModel) -> TrainState:
        """A state that owns `policy`, whose arrays the first step consumes."""
        with jax.set_mesh(self.mesh):
            state = start(trainable(policy), self.optimizer)
        return state._replace(policy=merge(state.policy, policy))

    def step(
        self,
        state: TrainState,
        batches: Sequence[Batch],
        loss: LossConfig,
        learning_rate: float,
        updates: int = 1,
        reference: LanguageModel | None = None,
    ) -> tuple[TrainState, dict[str, float]]:
        """Takes `updates` optimizer steps, each on all the batches. Consumes `state`.

        A KL term needs a `reference`, in any dtype, that shares no trained array with `state`.
        """
        if loss.kl and reference is None:
            raise ValueError("A loss with a KL term needs a reference policy")
        anchors = self.logprobs(reference, batches, loss) if loss.kl and reference else None
        old_logprobs, history = None, []
        for _ in range(updates):
            gradients, metrics, logprobs = self.gradients(state.policy, batches, loss, old_logprobs, anchors)
            old_logprobs = old_logprobs or logprobs
            with jax.set_mesh(self.mesh):
                new, norms = update(trainable(state), gradients, np.float32(learning_rate), self.optimizer)
            state = merge(new, state)
            history.append((metrics, norms))
            del gradients  # Before the next update's are made.
        return state, _metrics(jax.device_get(history), loss)

    def gradients(
        self,
        policy: LanguageModel,
        batches: Sequence[Batch],
        loss: LossConfig,
        old_logprobs: Sequence[PerToken] | None = None,
        reference_logprobs: Sequence[PerToken] | None = None,
    ) -> tuple[LanguageModel, LossMetrics, list[PerToken]]:
        """The gradient and the metrics over all batches, and each batch's log-probabilities.

        Without `old_logprobs` the old policy is the current one, and needs no pass of its own.
        """
        ratios = self._sequence_log_ratios(policy, batches, loss, old_logprobs)
        settings = (self.allowed, loss.params(first_update=not old_logprobs), loss.function, self.dtype, self.remat)
        logprobs: list[PerToken] = []
        with jax.set_mesh(self.mesh):
            sums = zero_sums(trainable(policy), loss.function)
            for index, batch in enumerate(self._transferred(batches, logprobs)):
                earlier = Earlier(
                    old_logprobs[index] if old_logprobs else batch.sampled_logprobs,
                    reference_logprobs[index] if reference_logprobs else None,
                    self._on_devices(ratios[index]) if ratios else None,
                )
                sums, new = accumulate(sums, policy, batch, earlier, *settings)
                logprobs.append(new)
        return sums[0], sums[1], logprobs

    def logprobs(self, policy: LanguageModel, batches: Sequence[Batch], loss: LossConfig) -> list[PerToken]:
        """Each batch's log-probabilities, with no gradient."""
        logprobs: list[PerToken] = []
        with jax.set_mesh(self.mesh):
            for batch in self._transferred(batches, logprobs):
                logprobs.append(compute_logprobs(policy, batch, self.allowed, np.float32(loss.temperature), self.dtype))
        return logprobs

    def _sequence_log_ratios(
        self, policy: LanguageModel, batches: Sequence[Batch], loss: LossConfig, old: Sequence[PerToken] | None
    ) -> list[np.ndarray] | None:
        """For a loss that reads them. A branch may lie in several rows and batches, but all of those are one host's."""
        if not inspect_loss(loss.function).uses_sequences:
            return None
        if not old:
            return [np.zeros_like(batch.weights) for batch in batches]
        new = self.logprobs(policy, batches, loss)
        scored, sequences = np.array([b.scored for b in batches]), np.array([b.sequences for b in batches])
        log_ratios = np.where(scored, np.array([*map(own_rows, new)]) - np.array([*map(own_rows, old)]), 0)
        sums, counts = (np.bincount(sequences.ravel(), values.ravel()) for values in (log_ratios, scored))
        return list(((sums / np.maximum(counts, 1))[sequences] * scored).astype(np.float32))

    def _transferred(self, batches: Sequence[Batch], results: Sequence[Array]) -> Iterator[Any]:
        """Each batch on the devices. It goes there while they still work on the last of `results`."""
        for batch in batches:
            jax.block_until_ready(results[-2:-1])  # Or every batch, with its image features, would be there at once.
            yield self._on_devices(batch)

    def _on_devices(self, rows: Any) -> Any:
        return jax.make_array_from_process_local_data(by_rows(self.mesh), rows)


def batch_shapes(
    shards: int, row_lengths: Sequence[int], tokens_per_device: int, max_image_tokens: int
) -> list[BatchShape]:
    """One shape for each length of row, on a host with so many `shards` of a batch.

    A row has room for the largest image, or for a quarter of its length.
    """
    return [
        BatchShape(
            rows=max(tokens_per_device // length, 1) * shards,
            length=length,
            image_tokens=min(max(max_image_tokens, length // 4), length),
        )
        for length in row_lengths
    ]


@functools.partial(jax.jit, static_argnames="loss")
def zero_sums(policy: LanguageModel, loss: Loss) -> Sums:
    return zeros_like(policy), LossMetrics.zero(loss)


@functools.partial(jax.jit, static_argnames=("loss", "dtype", "remat"), donate_argnames="sums")
def accumulate(
    sums: Sums,
    policy: LanguageModel,
    batch: Batch,
    earlier: Earlier,
    allowed: Array,
    params: LossParams,
    loss: Loss,
    dtype: DTypeLike,
    remat: bool,
) -> tuple[Sums, PerToken]:
    """Adds one micro-batch's gradient and metrics to `sums`, and gives its log-probabilities.

    The backward pass is split at the final hidden states, so that the head can take its gradient a chunk at a time.
    """

    def forward(trained: LanguageModel) -> Array:
        return hidden_states(_for_compute(merge(trained, policy), dtype), batch, remat)

    hidden, backward = jax.vjp(forward, trainable(policy))
    (gradients, metrics), d_hidden, logprobs = head_gradients(
        sums, _for_compute(policy, dtype), hidden, batch, earlier, allowed, params, loss
    )
    return (sharded(optax.tree.add(gradients, *backward(d_hidden))), metrics), constrain(logprobs, "batch")


@functools.partial(jax.jit, static_argnames="dtype")
def compute_logprobs(
    policy: LanguageModel, batch: Batch, allowed: Array, temperature: Array, dtype: DTypeLike
) -> PerToken:
    return constrain(chunked_logprobs(_for_compute(policy, dtype), batch, allowed, temperature), "batch")


def _for_compute(policy: LanguageModel, dtype: DTypeLike) -> LanguageModel:
    """Leaves the embeddings in float32. Their gradient adds up each use of a token, which stalls in bfloat16."""
    embeddings = map_weights(lambda path, param: param[...] if "embed_tokens.weight" in path else None, policy)
    return merge(embeddings, cast(policy, dtype))


def _metrics(history: Sequence[tuple[LossMetrics, tuple[Any, Any]]], loss: LossConfig) -> dict[str, float]:
    """Those of a batch's first update, but for the loss function's own, which are means in its last."""
    (first, (grad_norm, update_norm)), (last, _) = history[0], history[-1]
    taken, tokens = sum(np.isfinite(norms[0]) for _, norms in history), max(int(first.tokens), 1)
    metrics = {
        "loss": first.loss if loss.clip_range else first.likelihood_loss,
        "grad_norm": grad_norm,
        "update_norm": update_norm,
        "updates": taken,
        "non_finite": len(history) - taken,
        "tokens/trained": first.tokens,
    }
    if loss.clip_range:
        metrics |= {"logprob_gap/mean": first.gap / tokens, "logprob_gap/max": first.gap_max}
        for name, total in last.own.items():
            metrics[name if name == "clipped" else f"loss/{name}"] = total / max(int(last.own_tokens), 1)
    if loss.kl:
        metrics["kl"] = first.kl
    return {name: np.asarray(value).item() for name, value in metrics.items()}
