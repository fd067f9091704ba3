"""Tests a stage's best weights greedily, and validates weights during training."""

import json
import logging
from collections.abc import Callable, Mapping
from typing import Any

from ml_collections import ConfigDict

from cegrpo.evaluation.evaluate import blanked, evaluate, summarize
from cegrpo.evaluation.outcomes import TEST_KEYS, Outcome
from cegrpo.rollout.rollout import Environment
from cegrpo.runtime.errors import DataError
from cegrpo.runtime.workdir import Workdir
from cegrpo.stages import opening, progress
from cegrpo.stages.setup import Setup
from cegrpo.stages.splits import Split
from flaxvlm.model import LanguageModel

log = logging.getLogger(__name__)


def missing(config: ConfigDict, workdir: Workdir, stage: str) -> list[str]:
    """The names in summary.json of the tests that the stage's best weights have not had."""
    step, summary = progress.best_step(workdir, stage), progress.read_json(workdir, "summary.json")
    names = [stage, "rl_blank"] if stage == "rl" and config.eval.blank_control else [stage]
    return [name for name in names if summary.get(name, {}).get("step") != step]


def run(setup: Setup, workdir: Workdir, env: Environment, data: Mapping[str, Split], stage: str) -> None:
    config, test = setup.config, data["test"]
    names = missing(config, workdir, stage)
    if not names:
        return
    graded = [problem for problem in test.problems if not problem.judge_only]
    if not graded:
        raise DataError("Only a judge can grade the problems of data.test: use `cegrpo eval --benchmark`")
    env, weights = opening.with_drafts(env, workdir), opening.load_weights(setup, workdir, stage)
    for name in names:
        problems = graded if name == stage else [*map(blanked, graded)]
        outcomes = evaluate(env, weights.policy, problems, config.response.max_tokens)
        outcomes += [Outcome(row.id, None, config.reward.invalid) for row in test.skipped]
        result = summarize(outcomes) | {"judge_only": len(test.problems) - len(graded), "step": weights.step}
        workdir.lock.check()
        lines = [json.dumps(outcome.to_json(TEST_KEYS)) + "\n" for outcome in outcomes]
        workdir.write_text(f"eval/{name}.jsonl", "".join(lines))
        workdir.add_to_summary(name, result)
        log.info("%s: accuracy %.3f, valid %.3f", name, result["accuracy"], result["valid"])


def validator(
    config: ConfigDict, env: Environment, data: Mapping[str, Split]
) -> Callable[[LanguageModel], dict[str, Any]] | None:
    """None for a run with no validation data."""
    if "validation" not in data:
        return None
    problems = data["validation"].problems
    return lambda policy: summarize(evaluate(env, policy, list(problems), config.response.max_tokens))
