"""One training step of all hosts: they agree on a shape, each packs its own trees, and all update together."""

from collections.abc import Sequence

from cegrpo.runtime import multihost
from cegrpo.training import flops, packing
from cegrpo.training.losses import LossConfig
from cegrpo.training.optimizer import TrainState
from cegrpo.training.step import Trainer
from cegrpo.types import Tree
from flaxvlm.model import LanguageModel

NO_UPDATE = {"loss": 0.0, "grad_norm": 0.0, "updates": 0, "non_finite": 0, "tokens/real": 0, "flops": 0}


def train_step(
    trainer: Trainer,
    state: TrainState,
    trees: Sequence[Tree],
    loss: LossConfig,
    learning_rate: float,
    updates: int = 1,
    reference: LanguageModel | None = None,
) -> tuple[TrainState, dict[str, float]]:
    """Consumes `state`. With no trees, as when every group ties, it makes no update."""
    own = [tree for tree in trees if tree.trunk]  # The others' trunks are on other hosts.
    if loss.correction_cap and any(b.weight and b.logprobs is None for tree in own for b, _ in tree.walk()):
        raise ValueError("The correction needs the sampler's log-probabilities, and a branch has none")
    told = multihost.allgather(
        (packing.needs_of(own, trainer.shapes), flops.training(state.policy, own)), "choosing the rows' length"
    )
    all_hosts = [needs for needs, _ in told]
    batches = packing.pack(own, trainer.shapes, all_hosts)
    if not batches:
        return state, dict(NO_UPDATE)
    with multihost.barrier("the update"):
        state, metrics = trainer.step(state, batches, loss, learning_rate, updates, reference)
    real = sum(needs.tokens for needs in all_hosts)
    return state, metrics | {
        "tokens/real": real,
        "tokens/real_share": real / sum(batch.targets.size for batch in batches) / multihost.count(),
        "flops": float(updates * sum(work for _, work in told)),
    }
