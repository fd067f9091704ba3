"""What is run: the tasks, the arms, the rates and the seeds."""

import dataclasses
from typing import Any

from ml_collections import ConfigDict

import cegrpo

_NO_FORKS = {"rl.prefix_share": 0.0, "rl.group_size": 8}
ARMS: dict[str, dict[str, Any]] = {
    "grpo": _NO_FORKS,
    "grpo_halved": _NO_FORKS | {"rl.prefix_weight": 0.5},
    "frozen": {},
    "online": {"rl.prefixes": "online", "rl.normalizer": "batch"},
    "tree": {"rl.method": "tree"},
    "tree_halved": {"rl.method": "tree", "rl.prefix_weight": 0.5},
}
BASELINE = "grpo"
RATES = (1.25e-5, 2e-5, 3e-5, 5e-5, 8e-5, 1.25e-4, 2e-4, 3e-4, 5e-4, 8e-4, 1.25e-3, 2e-3, 3e-3, 5e-3, 8e-3)
HARVESTED = 2000 / 11450  # The paper's harvested problems for each problem of RL.


@dataclasses.dataclass(frozen=True)
class Setting:
    """A task, on which all arms start from one SFT model.

    Attributes:
        batch_sizes: For each arm, the one that brings its generated tokens nearest to the baseline's, as the SFT
            model samples.
        problems: Of RL. They are as many as `frozen` takes in one pass.
        first_rates: Those that tuning begins with.
        scored: The problems on which a run's last weights are sampled, once each.
    """

    preset: str
    steps: int
    batch_sizes: dict[str, int]
    problems: int
    first_rates: tuple[float, ...]
    tuning_seeds: range
    seeds: range
    scored: int


def _sizes(grpo: int, tree: int, **others: int) -> dict[str, int]:
    return {"grpo": grpo, "grpo_halved": grpo, **others, "tree": tree, "tree_halved": tree}


_CHAINS: dict[str, Any] = {
    "steps": 12,
    "first_rates": (8e-4, 1.25e-3, 2e-3),
    "tuning_seeds": range(1, 4),
    "seeds": range(101, 117),
    "scored": 512,
}
DEPTHS = {
    "chains:2": Setting("chains:2", batch_sizes=_sizes(16, 18, frozen=47, online=50), problems=282, **_CHAINS),
    "chains:8": Setting("chains:8", batch_sizes=_sizes(16, 12, frozen=43, online=46), problems=258, **_CHAINS),
}
CONFIRMATION = "geometry"
TASKS = DEPTHS | {
    CONFIRMATION: Setting(
        "quickstart",
        steps=8,
        batch_sizes=_sizes(12, 16, frozen=38, online=44),
        problems=152,
        first_rates=(1.25e-4, 2e-4, 3e-4),
        tuning_seeds=range(1, 3),
        seeds=range(101, 111),
        scored=320,
    )
}


def rl_config(task: Setting, sft_run: str, arm: str, rate: float, seed: int) -> ConfigDict:
    """With no validation, a run keeps its last weights."""
    config = cegrpo.load_config(task.preset)
    config.model.source, config.seed = sft_run, seed
    config.data.update(sft="", validation="")
    config.data.limit.rl, config.sft.steps = task.problems, 0
    config.sandbox.require_isolation = False  # As in the quickstart, whose model this is.
    config.harvest.problems = round(HARVESTED * task.problems)
    config.rl.update(
        steps=task.steps, batch_size=task.batch_sizes[arm], learning_rate=rate, save_every=task.steps, saved_trees=0
    )
    config.update_from_flattened_dict(ARMS[arm])
    return config
