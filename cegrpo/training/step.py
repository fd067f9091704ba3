"""The training step: gradients summed over micro-batches, then one AdamW update."""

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

from cegrpo import hosts
from cegrpo.training import flops
from cegrpo.training.losses import chunked_logprobs, head_gradients, hidden_states
from cegrpo.training.objective import Objective, PerToken, Terms, Totals
from cegrpo.training.optimizer import AdamW, State, sharded, start, update, zeros_like
from cegrpo.training.packing import Batch, Shape, pack, places
from cegrpo.trees import Tree
from flaxvlm.layers import cast, fill, map_weights, trained
from flaxvlm.model import LanguageModel
from flaxvlm.sharding import by_rows, constrain

__all__ = ["AdamW", "Objective", "State", "Trainer", "accumulate", "batch_shapes", "no_sums", "score", "update"]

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
    optimizer: AdamW = dataclasses.field(default_factory=AdamW)

    def start(self, policy: LanguageModel) -> State:
        """A state that owns `policy`, whose arrays the first step consumes."""
        with jax.set_mesh(self.mesh):
            weights, adam = start(trained(policy))
        return State(fill(weights, policy), adam)

    def step(
        self,
        state: State,
        trees: Sequence[Tree],
        objective: Objective,
        learning_rate: float,
        updates: int = 1,
        reference: LanguageModel | None = None,
    ) -> tuple[State, dict[str, float]]:
        """Takes `updates` optimizer steps on `trees`, or none if there are no trees. Consumes `state`.

        All hosts call this together, and each packs the trees whose trunks it holds. The metrics are the first
        update's, but for the share of clipped tokens, which is the last one's. A KL term needs a `reference`, in any
        dtype, that shares no trained array with `state`.
        """
        trees = [tree for tree in trees if tree.trunk]
        if objective.kl and reference is None:
            raise ValueError("An objective with a KL term needs a reference policy")
        if objective.correction_cap and any(b.weight and b.logprobs is None for tree in trees for b, _ in tree.walk()):
            raise ValueError("The correction needs the sampler's log-probabilities, and a branch has none")
        own = (sum(map(places, trees)), flops.training(state.policy, trees))
        real, work = map(sum, zip(*hosts.gather(own, "counting the tokens to train on"), strict=True))
        if not real:
            return state, {"loss": 0.0, "grad_norm": 0.0, "updates": 0, "non_finite": 0, "tokens/real": 0, "flops": 0}
        batches = list(pack(trees, self.shapes, kl=bool(objective.kl)))
        old_logprobs, history = None, []
        with hosts.together("the update"):
            anchors = self.logprobs(reference, batches, objective) if objective.kl and reference else None
            for _ in range(updates):
                gradients, totals, logprobs = self.gradients(state.policy, batches, objective, old_logprobs, anchors)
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
            "tokens/real": real,
            "flops": float(work * updates),
            "tokens/real_share": real / sum(batch.at.size for batch in batches) / hosts.count(),
        }
        if objective.clip:
            tokens = max(first.tokens, 1)
            metrics |= {"logprob_gap/mean": first.gap / tokens, "logprob_gap/max": first.gap_max}
            metrics["clipped"] = last.clipped / tokens
        if objective.kl:
            metrics["kl"] = first.kl
        return state, {name: np.asarray(value).item() for name, value in metrics.items()}

    def gradients(
        self,
        policy: LanguageModel,
        batches: Sequence[Batch],
        objective: Objective,
        old_logprobs: Sequence[PerToken] | None = None,
        reference_logprobs: Sequence[PerToken] | None = None,
    ) -> tuple[LanguageModel, Totals, list[PerToken]]:
        """The gradient and the loss over all batches, and each batch's log-probabilities.

        Without `old_logprobs` the old policy is the current one, and needs no pass of its own.
        """
        logprobs: list[PerToken] = []
        terms = objective.terms(first=not old_logprobs)
        with jax.set_mesh(self.mesh):
            sums = no_sums(trained(policy))
            for index, batch in enumerate(self._transferred(batches, logprobs)):
                old = old_logprobs[index] if old_logprobs else batch.sampled_logprobs  # Unread in a first update.
                anchor = reference_logprobs[index] if reference_logprobs else None
                sums, new = accumulate(sums, policy, batch, old, self.allowed, terms, self.dtype, self.remat, anchor)
                logprobs.append(new)
        return sums[0], sums[1], logprobs

    def logprobs(self, policy: LanguageModel, batches: Sequence[Batch], objective: Objective) -> list[PerToken]:
        """Each batch's log-probabilities, with no gradient."""
        logprobs: list[PerToken] = []
        with jax.set_mesh(self.mesh):
            for batch in self._transferred(batches, logprobs):
                logprobs.append(score(policy, batch, self.allowed, np.float32(objective.temperature), self.dtype))
        return logprobs

    def _transferred(self, batches: Sequence[Batch], results: Sequence[Array]) -> Iterator[Any]:
        """Each batch on the devices. It goes there while they still work on the last of `results`."""
        for own_rows in batches:
            jax.block_until_ready(results[-2:-1])  # Or every batch, with its image features, would be there at once.
            yield jax.make_array_from_process_local_data(by_rows(self.mesh), own_rows)


def batch_shapes(shards: int, row_lengths: Sequence[int], tokens_per_device: int, max_image_tokens: int) -> list[Shape]:
    """One shape for each length of row, on a host with so many `shards` of a batch.

    A row has room for the largest image, or for a quarter of its length.
    """
    return [
        Shape(
            rows=max(tokens_per_device // length, 1) * shards,
            length=length,
            image_tokens=min(max(max_image_tokens, length // 4), length),
        )
        for length in row_lengths
    ]


def _for_compute(policy: LanguageModel, dtype: DTypeLike) -> LanguageModel:
    """Leaves the embeddings in float32. Their gradient adds up each use of a token, which stalls in bfloat16."""
    return fill(
        map_weights(lambda path, p: p[...] if "embed_tokens.weight" in path else None, policy), cast(policy, dtype)
    )


@jax.jit
def no_sums(policy: LanguageModel) -> _Sums:
    return zeros_like(policy), Totals.zero()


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
    reference_logprobs: PerToken | None = None,
) -> tuple[_Sums, PerToken]:
    def forward(part: LanguageModel) -> Array:
        return hidden_states(_for_compute(fill(part, policy), dtype), batch, remat)

    hidden, backward = jax.vjp(forward, trained(policy))
    (gradients, totals), d_hidden, logprobs = head_gradients(
        sums, _for_compute(policy, dtype), hidden, batch, (old_logprobs, reference_logprobs), allowed, terms
    )
    return (sharded(optax.tree.add(gradients, *backward(d_hidden))), totals), constrain(logprobs, "batch")


@functools.partial(jax.jit, static_argnames="dtype")
def score(policy: LanguageModel, batch: Batch, allowed: Array, temperature: Array, dtype: DTypeLike) -> PerToken:
    return constrain(chunked_logprobs(_for_compute(policy, dtype), batch, allowed, temperature), "batch")
