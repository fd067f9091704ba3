"""From hidden states to the loss and back, a chunk of targets at a time, and only as far as there is loss."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from cegrpo.sampling.logits import log_softmax
from cegrpo.training.losses import Earlier, Loss, LossMetrics, LossParams, PerToken, loss_and_metrics
from cegrpo.training.optimizer import sharded
from cegrpo.training.packing import Batch
from flaxvlm.model import LanguageModel
from flaxvlm.params import map_weights, merge, trainable
from flaxvlm.sharding import constrain, replicate_per_shard, row_shards

LOGITS_PER_ROW = 1 << 27  # Half a gigabyte of float32 at a time.
LONGEST_CHUNK = 512
# In bfloat16, adding a chunk's gradient to the head's takes as long as the matmuls of 500 tokens. So a device with
# fewer rows than this takes longer chunks, as if it had as many.
BFLOAT16_ROWS = 4

Hidden = Float[Array, "rows length width"]
Allowed = Bool[Array, " vocab"]
T = TypeVar("T")


def hidden_states(policy: LanguageModel, batch: Batch, remat: bool = False) -> Hidden:
    """In the order of the batch's targets."""
    return jnp.take_along_axis(policy(batch.inputs, remat)[0], batch.target_index[..., None], 1)


def target_logprobs(policy: LanguageModel, batch: Batch, allowed: Allowed, temperature: float | Array) -> PerToken:
    """Each target's log-probability as the sampler defines it, and 0 where there is no weight. All logits at once."""
    return _logprobs_and_entropies(policy, hidden_states(policy, batch), batch, allowed, temperature)[0]


def chunked_logprobs(policy: LanguageModel, batch: Batch, allowed: Allowed, temperature: Array) -> PerToken:
    """The same in bounded memory, and with no gradient."""
    hidden = hidden_states(policy, batch)
    policy = _with_copied_head(policy, len(hidden), hidden.dtype)

    def visit(_: None, chunk: Batch, hidden: Hidden) -> tuple[None, PerToken]:
        return None, _logprobs_and_entropies(policy, hidden, chunk, allowed, temperature)[0]

    return _over_chunks(visit, None, jnp.zeros(batch.target_index.shape), batch, (hidden,), len(allowed))[1]


def head_gradients(
    sums: tuple[LanguageModel, LossMetrics],
    policy: LanguageModel,
    hidden: Hidden,
    batch: Batch,
    earlier: Earlier,
    allowed: Allowed,
    params: LossParams,
    loss: Loss,
) -> tuple[tuple[LanguageModel, LossMetrics], Hidden, PerToken]:
    """`sums` plus the head's gradient and the batch's metrics; the gradient of `hidden`; and the log-probabilities.

    A token's loss needs no other token, so each chunk's gradient is taken at once, and its logits are neither stored
    nor computed again.
    """
    name, policy = _head_name(policy), _with_copied_head(policy, len(hidden), hidden.dtype)
    gradients, metrics = sums

    def head_of(weights: LanguageModel) -> LanguageModel:
        return map_weights(lambda path, param: param[...] if name in path else None, trainable(weights))

    def loss_of(head: LanguageModel, hidden: Hidden, chunk: Batch, earlier: Earlier) -> tuple[Array, Any]:
        with_head = merge(head, policy)
        logprobs, entropies = _logprobs_and_entropies(with_head, hidden, chunk, allowed, params.temperature)
        metrics = loss_and_metrics(loss, logprobs, entropies, earlier, chunk, params)
        return metrics.loss, (metrics, logprobs)

    def visit(so_far: Any, chunk: Batch, hidden: Hidden, earlier: Earlier) -> Any:
        gradient = jax.grad(loss_of, (0, 1), has_aux=True)
        (d_head, d_hidden), (metrics, logprobs) = gradient(head_of(policy), hidden, chunk, earlier)
        return (optax.tree.add(so_far[0], d_head), so_far[1].plus(metrics)), (d_hidden, logprobs)

    # Each device adds up the gradient of its own copy of the head, and the copies are summed once, at the end.
    zero_head = head_of(_with_copied_head(optax.tree.zeros_like(gradients), len(hidden), jnp.float32))
    zeros = (jnp.zeros_like(hidden), jnp.zeros(batch.target_index.shape))
    (by_copy, metrics), (d_hidden, logprobs) = _over_chunks(
        visit, (zero_head, metrics), zeros, batch, (hidden, earlier), len(allowed)
    )
    head = jax.tree.map(lambda old, more: old + more.reshape(-1, *old.shape).sum(0), head_of(gradients), by_copy)
    return (merge(sharded(head), gradients), metrics), d_hidden, logprobs


def chunk_size(shape: tuple[int, ...], vocab: int, dtype: DTypeLike) -> int:
    """The targets of each row that are scored at a time, for a batch of `shape` on the current mesh."""
    rows, length = shape
    most = min(LONGEST_CHUNK, 1 << (LOGITS_PER_ROW // vocab).bit_length() - 1)
    if dtype == jnp.bfloat16:
        most *= max(BFLOAT16_ROWS * row_shards(rows) // rows, 1)
    return math.ceil(length / math.ceil(length / most))


def _head_name(policy: LanguageModel) -> str:
    return "embed_tokens" if policy.decoder.lm_head is None else "lm_head"


def _with_copied_head(policy: LanguageModel, rows: int, dtype: DTypeLike) -> LanguageModel:
    """Or each chunk would cast the head, gather it, and sum its gradient over the devices."""
    name = f"{_head_name(policy)}.weight"
    return map_weights(
        lambda path, p: replicate_per_shard(p[...].astype(dtype), rows, "vocab") if name in path else p[...], policy
    )


def _logprobs_and_entropies(
    policy: LanguageModel, hidden: Hidden, batch: Batch, allowed: Allowed, temperature: Any
) -> tuple[PerToken, PerToken]:
    """The targets' log-probabilities, and the entropies, which XLA leaves out unless the loss reads them."""
    logprobs = log_softmax(policy.decoder.logits(hidden), allowed, temperature)
    # A masked sum, unlike a gather, needs no more than a scalar from each shard of the vocabulary.
    chosen = (jnp.arange(len(allowed)) == batch.targets[..., None]) & batch.scored[..., None]
    return jnp.where(chosen, logprobs, 0).sum(-1), -(jnp.exp(logprobs) * jnp.where(allowed, logprobs, 0)).sum(-1)


def _over_chunks(
    visit: Callable[..., Any], carry: T, zeros: Any, batch: Batch, arrays: tuple[Any, ...], vocab: int
) -> tuple[T, Any]:
    """Scans `visit(carry, batch, *arrays)` along the rows, up to the last weight. Past it, `zeros` stay."""
    length = batch.target_index.shape[1]
    size = chunk_size(batch.target_index.shape, vocab, arrays[0].dtype)

    def pad(array: Array) -> Array:
        return jnp.pad(array, [(0, 0), (0, -length % size)] + [(0, 0)] * (array.ndim - 2))

    no_inputs: Any = None  # They are in the rows' order, and all else is in the targets'.
    given, zeros = jax.tree.map(pad, ((batch._replace(inputs=no_inputs), *arrays), zeros))

    def step(index: Array, state: tuple[T, Any]) -> tuple[T, Any]:
        def take(whole: Array) -> Array:
            return jax.lax.dynamic_slice_in_dim(whole, index * size, size, 1)

        def put(whole: Array, part: Array) -> Array:
            return constrain(jax.lax.dynamic_update_slice_in_dim(whole, part, index * size, 1), "batch")

        carry, parts = visit(state[0], *jax.tree.map(take, given))
        return carry, jax.tree.map(put, state[1], parts)

    chunks = (batch.scored.sum(1).max() + size - 1) // size
    carry, results = jax.lax.fori_loop(0, chunks, step, (carry, zeros))
    return carry, jax.tree.map(lambda whole: whole[:, :length], results)
