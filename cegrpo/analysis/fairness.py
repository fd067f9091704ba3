"""What makes a comparison of runs unfair, or its intervals too narrow."""

import statistics
from collections.abc import Iterator, Sequence

from cegrpo.analysis.arms import Arm, differing_keys, identity
from cegrpo.analysis.runs import FinishedRun

BUDGET_TOLERANCE = 1.1  # A run may overshoot its budget by a step.


def warnings(arms: Sequence[Arm], shared_problems: int) -> Iterator[str]:
    yield from _budgets(arms)
    if len({frozenset(run.sft_model for run in arm.runs) for arm in arms}) > 1:
        yield "The groups did not start from the same SFT models."
    yield from _data(arms, shared_problems)
    if lone := [arm.label for arm in arms if len(arm.runs) == 1]:
        yield f"One seed only, so the intervals leave out the luck of its training: {'; '.join(lone)}."
    if len({tuple(arm.seeds) for arm in arms}) > 1:
        yield "The groups do not have the same seeds."
    if len({frozenset(identity(trial["settings"]) for trial in arm.tuning) for arm in arms}) > 1:
        yield "The groups were not tuned over the same values."
    if untimed := [arm.label for arm in arms if any(map(_has_untimed_harvest, arm.runs))]:
        yield f"The harvest's time is unknown, and so not counted: {'; '.join(untimed)}."


def _budgets(arms: Sequence[Arm]) -> Iterator[str]:
    """An arm without RL has no budget to differ in."""
    tokens = {arm.label: statistics.fmean(run.spent["tokens"] for run in arm.runs) for arm in arms}
    trained = [label for label in tokens if tokens[label]]
    if not trained:
        return
    least, most = min(trained, key=lambda label: tokens[label]), max(trained, key=lambda label: tokens[label])
    if tokens[most] > BUDGET_TOLERANCE * tokens[least]:
        yield (
            f"The budgets differ: {most} generated {tokens[most]:,.0f} tokens a run, and {least} "
            f"{tokens[least]:,.0f}. Give all the same rl.max_tokens."
        )


def _data(arms: Sequence[Arm], shared_problems: int) -> Iterator[str]:
    varied = differing_keys(arms)
    most_problems = max(len(run.test) for arm in arms for run in arm.runs)
    if most_problems > shared_problems:
        yield f"The test sets differ: of up to {most_problems} problems, only the {shared_problems} in all count."
    elif "data.test" in varied:
        yield "The test sets differ in data.test, though not in their ids. Problems are paired by id."
    if "data.validation" in varied or "data.limit.validation" in varied:
        yield "The validation sets differ, so the curves cannot be compared."


def _has_untimed_harvest(run: FinishedRun) -> bool:
    return bool(run.harvest["tokens"]) and not run.harvest["seconds"]
