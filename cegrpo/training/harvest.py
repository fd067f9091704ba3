"""Samples the SFT policy, and cuts its responses into the prefixes that CE-GRPO forks from."""

import collections
import dataclasses
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from tqdm.auto import tqdm

from cegrpo import hosts
from cegrpo.credit import grpo
from cegrpo.credit.groups import Start
from cegrpo.credit.prefixes import Prefix, Response, cut, forkable
from cegrpo.credit.selectors import Selection
from cegrpo.data.problem import Problem
from cegrpo.rollouts import Rollouts, describe
from cegrpo.sampling.tokens import Decoding
from flaxvlm.model import LanguageModel


def rollout_decoding(config: ConfigDict) -> Decoding:
    """RL's own settings, which harvest shares. A checkpoint's generation config has no say in them."""
    return Decoding(config.response.max_tokens, config.rl.temperature, config.rl.top_k, config.rl.top_p)


def rollout_seed(config: ConfigDict) -> int:
    return config.seed if config.rl.seed is None else config.rl.seed


def harvest_decoding(config: ConfigDict) -> Decoding:
    return dataclasses.replace(rollout_decoding(config), entropy_top_k=config.harvest.entropy_top_k)


def selection(config: ConfigDict, kinds: tuple[str, ...]) -> Selection:
    return Selection(config.harvest.margin, config.harvest.explore, kinds)


def harvest(
    config: ConfigDict, rollouts: Rollouts, policy: LanguageModel, pool: Sequence[Problem], step: int = 0
) -> tuple[list[Prefix], dict[str, Any]]:
    """The distinct prefixes, in random order, and an account of the responses that they came from.

    `step` is the number of RL steps that `policy` has taken.
    """
    began, settings = time.perf_counter(), config.harvest
    seed = (rollout_seed(config), 0, *[step] * bool(step))  # RL's steps count from 1.
    rng = np.random.default_rng(seed)
    starts = [Start(pool[index]) for index in rng.permutation(len(pool))[: settings.problems]]
    decoding = harvest_decoding(config)
    total = len(starts) * settings.responses
    with tqdm(desc="harvest", total=total // hosts.count(), unit="response", mininterval=1, leave=not step) as bar:
        groups = rollouts.survey(policy, starts, settings.responses, decoding, seed, bar.update)

    responses = [
        Response(group.start.problem.id, c.ids, c.entropies, events)
        for group in groups
        for c in group.completions
        if not c.truncated and (events := forkable(rollouts.task.spans(rollouts.tokenizer.pieces(c.ids))))
    ]
    prefixes = cut(responses, settings.selector, selection(config, rollouts.task.kinds), rng)
    short = [prefix for prefix in prefixes if len(prefix.ids) <= settings.max_prefix_share * decoding.max_new_tokens]
    distinct = list({(prefix.problem, prefix.ids): prefix for prefix in short}.values())
    tied = [not grpo.advantages(group.rewards, config.rl.tie_tolerance).any() for group in groups]
    means = describe(groups)
    account = {
        "responses": total,
        "valid": means.get("reward/valid", 0.0),
        "accuracy": means.get("reward/correct", 0.0),
        "reward": means.get("reward", 0.0),
        "tied": float(np.mean(tied or [True])),
        "tokens": means.get("tokens/generated", 0),
        "seconds": time.perf_counter() - began,
        "prefixes": len(distinct),
        "events": dict(collections.Counter(prefix.event for prefix in distinct)),
        "dropped": {
            "unusable, invalid or truncated": total - len(responses),
            "too long": len(prefixes) - len(short),
            "duplicate": len(short) - len(distinct),
        },
    }
    return [distinct[index] for index in rng.permutation(len(distinct))], account
