"""The RL loop: sample and score as the method asks, weigh each token by its credit, and take a step."""

import itertools
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from cegrpo import records
from cegrpo.credit import methods, weights
from cegrpo.credit.groups import Group, Settings
from cegrpo.rollouts import Explorer, Rollouts, describe, numbered
from cegrpo.run_folder import RunFolder
from cegrpo.sampling.tokens import Decoding
from cegrpo.training.harvest import harvest_decoding, rollout_decoding, rollout_seed, selection
from cegrpo.training.loop import Loop, Metrics, Plan
from cegrpo.training.starts import Planner
from cegrpo.training.step import Objective, State, Trainer
from flaxvlm.layers import fill
from flaxvlm.model import LanguageModel


def train(
    config: ConfigDict,
    folder: RunFolder,
    loop: Loop,
    trainer: Trainer,
    rollouts: Rollouts,
    state: State,
    planner: Planner,
    reference: LanguageModel | None = None,
) -> None:
    """`reference` is the trained part of the policy that the KL term stays near."""
    rl, pieces = config.rl, rollouts.tokenizer.pieces
    reference = reference and fill(reference, state.policy)
    for step in loop:
        with loop.timed("prepare"):
            plan, harvested = planner.at(step, state.policy)  # Problems, and the pool's prefixes.
        groups, metrics = _sample_and_credit(config, rollouts, state.policy, plan, step)
        rollouts.prompter.read_ahead([start.problem for start in plan.share(step + 1).values()])
        with loop.timed("update"):
            trees = weights.trees(groups, rl.normalizer, config.response.max_tokens, kl=bool(rl.kl))
            rate = plan.learning_rate(step)
            state, update = trainer.step(state, trees, objective(rl), rate, rl.updates_per_batch, reference)

        records.save(folder, step, groups, pieces, rollouts.task.spans, rl.saved_trees)
        metrics["tokens/generated"] += harvested
        loop.record(step, state, update | metrics)


def _sample_and_credit(
    config: ConfigDict, rollouts: Rollouts, policy: LanguageModel, plan: Plan, step: int
) -> tuple[list[Group], Metrics]:
    """The groups to train on. The explorer, with its copy of the weights and its caches, is gone before the update."""
    rl = config.rl
    explore = Explorer(rollouts, policy, decoding(config), (rollout_seed(config), step), rl.shuffle_rewards)
    credit, settings = methods.credit(rl), _settings(config, rollouts.task.kinds)

    def more(turn: int, count: int) -> list[Group]:
        return credit(explore, numbered(plan.spares(step, turn, methods.prompts(rl, count))), settings)

    groups = methods.resampled(credit(explore, numbered(plan.share(step)), settings), more, rl.resample_rounds)
    return groups, _account(explore, groups) | {"skipped": plan.size - len(explore.sampled[0])}


def decoding(config: ConfigDict) -> Decoding:
    """Online, the selector reads each step's entropies."""
    return harvest_decoding(config) if methods.is_online(config.rl) else rollout_decoding(config)


def objective(rl: ConfigDict) -> Objective:
    return Objective(rl.temperature, (rl.clip_low, rl.clip_high), kl=rl.kl, correction_cap=rl.correction_cap)


def _settings(config: ConfigDict, kinds: tuple[str, ...]) -> Settings:
    rl, harvest = config.rl, config.harvest
    return Settings(
        group_size=rl.group_size,
        fork_samples=methods.fork_samples(rl),
        tie_tolerance=rl.tie_tolerance,
        divide_by_std=rl.divide_by_std,
        forks_per_prompt=rl.batch_size / methods.prompts(rl, rl.batch_size) - 1,
        selector=harvest.selector,
        selection=selection(config, kinds),
        longest_prefix=harvest.max_prefix_share * config.response.max_tokens,
    )


def _account(explore: Explorer, groups: Sequence[Group]) -> Metrics:
    """Rewards are those of the step's own prompts, without forks or replacements. Tokens are all that were sampled."""
    ties: dict[str, list[bool]] = {}
    for group in groups:
        for name in ("tied", f"tied/{group.start.kind}"):
            ties.setdefault(name, []).append(group.tied)
    tokens = sum(len(c.ids) for group in itertools.chain(*explore.sampled) for c in group.completions)
    return {
        **describe(explore.sampled[0]),
        "tokens/generated": tokens,
        **{name: float(np.mean(tied)) for name, tied in ties.items()},
        **{f"seconds/{phase}": seconds for phase, seconds in explore.seconds.items()},
        "speed/sample_tokens_per_second": tokens / explore.seconds["sample"],
        "speed/tokens_per_pass": explore.tokens_per_pass,
    }
