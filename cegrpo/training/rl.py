"""The RL loop. With prefixes among its starts it is CE-GRPO, and without them trajectory GRPO."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from cegrpo.credit import grpo
from cegrpo.credit.groups import Group
from cegrpo.rollouts import Rollouts, describe
from cegrpo.run_folder import RunFolder
from cegrpo.sampling.tokens import Decoding
from cegrpo.training.loop import Loop
from cegrpo.training.step import Objective, State, Trainer
from flaxvlm.tokenizer import Tokenizer


def train(
    config: ConfigDict, folder: RunFolder, loop: Loop, trainer: Trainer, rollouts: Rollouts, state: State
) -> None:
    rl, decoding = config.rl, rollout_decoding(config)
    objective = Objective(rl.temperature, (rl.clip_low, rl.clip_high))
    for step in loop:
        starts, seed = loop.plan.share(step), (config.seed, step)
        with loop.timed("sample"):
            sampled = rollouts.sample(state.policy, starts, rl.group_size, decoding, seed)
        with loop.timed("score"):
            groups = rollouts.score(sampled)
        if rl.shuffle_rewards:
            groups = _shuffle_rewards(groups, np.random.default_rng(seed))
        with loop.timed("update"):
            trees = grpo.trees(groups, rl.tie_tolerance)
            state, metrics = trainer.step(state, trees, objective, loop.plan.learning_rate(step), rl.updates_per_batch)

        folder.save_trees(step, _readable(groups, rollouts.tokenizer, rl.tie_tolerance, rl.saved_trees))
        metrics |= describe(groups) | tied_shares(groups, rl.tie_tolerance) | {"skipped": rl.batch_size - len(groups)}
        loop.record(step, state, metrics)


def rollout_decoding(config: ConfigDict) -> Decoding:
    """RL's own settings, which harvest shares. A checkpoint's generation config has no say in them."""
    return Decoding(config.response.max_tokens, config.rl.temperature, config.rl.top_k, config.rl.top_p)


def tied_shares(groups: Sequence[Group], tolerance: float) -> dict[str, float]:
    ties: dict[str, list[bool]] = {}
    for group in groups:
        for name in ("tied", f"tied/{group.start.kind}"):
            ties.setdefault(name, []).append(not grpo.advantages(group.rewards, tolerance).any())
    return {name: float(np.mean(tied)) for name, tied in ties.items()}


def _shuffle_rewards(groups: Sequence[Group], rng: np.random.Generator) -> list[Group]:
    """A control: the same advantages, given to the wrong branches."""
    return [dataclasses.replace(group, rewards=rng.permutation(group.rewards).tolist()) for group in groups]


def _readable(groups: Sequence[Group], tokenizer: Tokenizer, tolerance: float, count: int) -> list[dict[str, Any]]:
    """The `count` groups whose rewards differ most, with text as lists of lines."""
    return [
        {
            "problem": group.start.problem.id,
            "question": group.start.problem.question,
            "reference": group.start.problem.answer,
            "prefix": tokenizer.decode(group.start.prefix).splitlines(),
            "branches": [
                {
                    "text": tokenizer.decode(completion.ids).splitlines(),
                    "reward": reward,
                    "advantage": advantage,
                    "score": dataclasses.asdict(score),
                }
                for completion, score, reward, advantage in zip(
                    group.completions,
                    group.scores,
                    group.rewards,
                    grpo.advantages(group.rewards, tolerance),
                    strict=True,
                )
            ],
        }
        for group in sorted(groups, key=lambda group: -np.ptp(group.rewards))[:count]
    ]
