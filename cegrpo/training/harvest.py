"""Samples the SFT policy, and cuts its responses into the prefixes that CE-GRPO forks from."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from tqdm.auto import tqdm

from cegrpo import hosts
from cegrpo.credit.groups import Start
from cegrpo.credit.prefixes import Prefix, Response, cut
from cegrpo.credit.selectors import Selection
from cegrpo.data.problem import Problem
from cegrpo.protocol.spans import event_spans
from cegrpo.rollouts import Rollouts, describe
from cegrpo.sampling.tokens import Decoding
from cegrpo.training.rl import rollout_decoding, tied_shares
from flaxvlm.model import LanguageModel


def harvest_decoding(config: ConfigDict) -> Decoding:
    return dataclasses.replace(rollout_decoding(config), entropy_top_k=config.harvest.entropy_top_k)


def harvest(
    config: ConfigDict, rollouts: Rollouts, policy: LanguageModel, pool: Sequence[Problem]
) -> tuple[list[Prefix], dict[str, Any]]:
    """The distinct prefixes, in random order, and an account of the responses that they came from."""
    settings, seed = config.harvest, (config.seed, 0)  # RL's steps count from 1.
    rng = np.random.default_rng(seed)
    starts = [Start(pool[index]) for index in rng.permutation(len(pool))[: settings.problems]]
    decoding = harvest_decoding(config)
    total = len(starts) * settings.responses
    with tqdm(desc="harvest", total=total // hosts.count(), unit="response", mininterval=1) as bar:
        groups = rollouts.survey(policy, starts, settings.responses, decoding, seed, bar.update)

    responses = [
        Response(group.start.problem.id, c.ids, c.entropies, event_spans(rollouts.tokenizer.pieces(c.ids)))
        for group in groups
        for c, score in zip(group.completions, group.scores, strict=True)
        if score.valid and not c.truncated
    ]
    prefixes = cut(responses, settings.selector, Selection(settings.margin, settings.explore), rng)
    short = [prefix for prefix in prefixes if len(prefix.ids) <= settings.max_prefix_share * decoding.max_new_tokens]
    distinct = list({(prefix.problem, prefix.ids): prefix for prefix in short}.values())
    means = describe(groups)
    account = {
        "responses": total,
        "valid": means.get("reward/valid", 0.0),
        "accuracy": means.get("reward/correct", 0.0),
        "reward": means.get("reward", 0.0),
        "tied": tied_shares(groups, config.rl.tie_tolerance).get("tied", 1.0),
        "tokens": means.get("tokens/generated", 0),
        "prefixes": len(distinct),
        "events": dict(collections.Counter(prefix.event for prefix in distinct)),
        "dropped": {
            "unusable, invalid or truncated": total - len(responses),
            "too long": len(prefixes) - len(short),
            "duplicate": len(short) - len(distinct),
        },
    }
    return [distinct[index] for index in rng.permutation(len(distinct))], account
