"""Samples the SFT policy, and cuts its responses into the prefixes that CE-GRPO forks from."""

import collections
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from tqdm.auto import tqdm

from cegrpo.credit import prefixes
from cegrpo.credit.prefixes import Prefix
from cegrpo.rollout.metrics import reward_metrics
from cegrpo.rollout.rollout import Environment, sample_all, usable
from cegrpo.runtime import multihost
from cegrpo.runtime.errors import DataError
from cegrpo.runtime.workdir import Workdir
from cegrpo.stages import opening, progress, settings
from cegrpo.stages.setup import Setup
from cegrpo.stages.splits import Split
from cegrpo.types import Problem, Prompt
from flaxvlm.model import LanguageModel

log = logging.getLogger(__name__)


def run(setup: Setup, workdir: Workdir, env: Environment, data: Mapping[str, Split]) -> None:
    weights = opening.load_weights(setup, workdir, progress.stage_before_rl(setup.config, workdir))
    pool, account = harvest(setup.config, opening.with_drafts(env, workdir), weights.policy, data["rl"].problems)
    if not pool:
        raise DataError(f"The harvest gave no prefix, having dropped {account['dropped']}: train SFT for longer")
    workdir.lock.check()
    workdir.add_to_summary("harvest", account)
    workdir.write_text(progress.PREFIX_FILE, prefixes.dumps(pool))
    log.info("harvest: %d prefixes from %d responses", len(pool), account["responses"])


def harvest(
    config: ConfigDict, env: Environment, policy: LanguageModel, problems: Sequence[Problem], step: int = 0
) -> tuple[list[Prefix], dict[str, Any]]:
    """The distinct prefixes, in random order, and an account of the responses that they came from.

    `step` is the number of RL steps that `policy` has taken.
    """
    began, branches = time.perf_counter(), config.harvest.responses
    # The 0 sets these draws apart from those of RL's steps, which count from 1.
    seed = (settings.rollout_seed(config), 0, step) if step else (settings.rollout_seed(config), 0)
    rng = np.random.default_rng(seed)
    prompts = [Prompt(problems[index]) for index in rng.permutation(len(problems))[: config.harvest.problems]]
    total, params = len(prompts) * branches, settings.harvest_params(config)
    with tqdm(desc="harvest", total=total // multihost.count(), unit="response", mininterval=1, leave=not step) as bar:
        groups = usable(sample_all(env, policy, prompts, branches, params, seed, progress=bar.update))

    responses = []
    for group in groups:
        for completion in group.completions:
            if response := prefixes.forkable(group.prompt.problem, completion, env.events(completion.ids)):
                responses.append(response)
    cut = prefixes.cut(responses, settings.selection_of(config, env.task), rng)
    short = [prefix for prefix in cut if len(prefix.ids) <= config.harvest.max_prefix_share * params.max_new_tokens]
    distinct = list({(prefix.problem, prefix.ids): prefix for prefix in short}.values())

    means, tied = reward_metrics(groups), [np.ptp(group.rewards) <= config.rl.tie_tolerance for group in groups]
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
            "too long": len(cut) - len(short),
            "duplicate": len(short) - len(distinct),
        },
    }
    return [distinct[index] for index in rng.permutation(len(distinct))], account
