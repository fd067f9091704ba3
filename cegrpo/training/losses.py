"""From hidden states to the loss and back, a chunk of targets at a time, and only as far as there is loss."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from cegrpo.sampling.tokens import log_softmax
from cegrpo.training.objective import PerToken, Terms, Totals, totals_of
from cegrpo.training.optimizer import sharded
from cegrpo.training.packing import Batch
from flaxvlm.layers import fill, map_weights, trained
from flaxvlm.model import LanguageModel
from flaxvlm.sharding import constrain, copies, row_shards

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
    return jnp.take_along_axis(policy(batch.inputs, remat)[0], batch.at[..., None], 1)


def target_logprobs(policy: LanguageModel, batch: Batch, allowed: Allowed, temperature: float | Array) -> PerToken:
    """Each target's log-probability as the sampler defines it, and 0 where there is no weight. All logits at once."""
    return _score(policy, hidden_states(policy, batch), batch, allowed, temperature)


def chunked_logprobs(policy: LanguageModel, batch: Batch, allowed: Allowed, temperature: Array) -> PerToken:
    """The same in bounded memory, and with no gradient."""
    hidden = hidden_states(policy, batch)
    policy = _with_copied_head(policy, len(hidden), hidden.dtype)

    def visit(_: None, chunk: Batch, hidden: Hidden) -> tuple[None, PerToken]:
        return None, _score(policy, hidden, chunk, allowed, temperature)

    return _over_chunks(visit, None, jnp.zeros(batch.at.shape), batch, (hidden,), len(allowed))[1]


def head_gradients(
    sums: tuple[LanguageModel, Totals],
    policy: LanguageModel,
    hidden: Hidden,
    batch: Batch,
    others: tuple[PerToken, PerToken | None],
    allowed: Allowed,
    terms: Terms,
) -> tuple[tuple[LanguageModel, Totals], Hidden, PerToken]:
    """`sums` plus the head's gradient and the batch's totals; the gradient of `hidden`; and the log-probabilities.

    `others` are the old and the reference policy's. A token's loss needs no other token, so each chunk's gradient is
    taken at once, and its logits are neither stored nor computed again.
    """
    name, policy = _head_name(policy), _with_copied_head(policy, len(hidden), hidden.dtype)

    def head_of(weights: LanguageModel) -> LanguageModel:
        return map_weights(lambda path, param: param[...] if name in path else None, trained(weights))

    def loss_of(head: LanguageModel, hidden: Hidden, chunk: Batch, others: Any) -> tuple[Array, Any]:
        logprobs = _score(fill(head, policy), hidden, chunk, allowed, terms.temperature)
        totals = totals_of(logprobs, others[0], others[1], chunk, terms)
        return totals.loss, (totals, logprobs)

    def visit(sums: Any, chunk: Batch, hidden: Hidden, others: Any) -> Any:
        gradient = jax.grad(loss_of, (0, 1), has_aux=True)
        (d_head, d_hidden), (totals, logprobs) = gradient(head_of(policy), hidden, chunk, others)
        return (optax.tree.add(sums[0], d_head), sums[1].plus(totals)), (d_hidden, logprobs)

    zeros = (jnp.zeros_like(hidden), jnp.zeros(batch.at.shape))
    start = head_of(_with_copied_head(optax.tree.zeros_like(sums[0]), len(hidden), jnp.float32))
    (own, totals), (d_hidden, logprobs) = _over_chunks(
        visit, (start, sums[1]), zeros, batch, (hidden, others), len(allowed)
    )
    head = jax.tree.map(lambda earlier, more: earlier + more.reshape(-1, *earlier.shape).sum(0), head_of(sums[0]), own)
    return (fill(sharded(head), sums[0]), totals), d_hidden, logprobs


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
    return map_weights(lambda path, p: copies(p[...].astype(dtype), rows, "vocab") if name in path else p[...], policy)


def _scored(batch: Batch) -> Bool[Array, "rows length"]:
    scored = jnp.asarray(batch.weights != 0)
    return scored if batch.kl_weights is None else scored | (batch.kl_weights != 0)


def _score(policy: LanguageModel, hidden: Hidden, batch: Batch, allowed: Allowed, temperature: Any) -> PerToken:
    logprobs = log_softmax(policy.decoder.logits(hidden), allowed, temperature)
    # A masked sum, unlike a gather, needs no more than a scalar from each shard of the vocabulary.
    chosen = (jnp.arange(len(allowed)) == batch.targets[..., None]) & _scored(batch)[..., None]
    return jnp.where(chosen, logprobs, 0).sum(-1)


def _over_chunks(
    visit: Callable[..., Any], carry: T, zeros: Any, batch: Batch, arrays: tuple[Any, ...], vocab: int
) -> tuple[T, Any]:
    """Scans `visit(carry, batch, *arrays)` along the rows, up to the last weight. Past it, `zeros` stay."""
    length = batch.at.shape[1]
    size = chunk_size(batch.at.shape, vocab, arrays[0].dtype)
    pad = lambda x: jnp.pad(x, [(0, 0), (0, -length % size)] + [(0, 0)] * (x.ndim - 2))  # noqa: E731
    no_inputs: Any = None  # They are in the rows' order, and all else is in the targets'.
    given, zeros = jax.tree.map(pad, ((batch._replace(inputs=no_inputs), *arrays), zeros))

    def step(index: Array, state: tuple[T, Any]) -> tuple[T, Any]:
        def take(whole: Array) -> Array:
            return jax.lax.dynamic_slice_in_dim(whole, index * size, size, 1)

        def put(whole: Array, part: Array) -> Array:
            return constrain(jax.lax.dynamic_update_slice_in_dim(whole, part, index * size, 1), "batch")

        carry, parts = visit(state[0], *jax.tree.map(take, given))
        return carry, jax.tree.map(put, state[1], parts)

    carry, results = jax.lax.fori_loop(0, -(-_scored(batch).sum(1).max() // size), step, (carry, zeros))
    return carry, jax.tree.map(lambda whole: whole[:, :length], results)
