"""What makes a comparison of runs unfair, or its intervals too narrow."""

import statistics
from collections.abc import Iterator, Sequence

from cegrpo.analysis.arms import Arm, differing, identity

BUDGET_TOLERANCE = 1.1  # A run may overshoot its budget by a step.


def warnings(arms: Sequence[Arm], shared_problems: int) -> Iterator[str]:
    runs, keys = [run for arm in arms for run in arm.runs], differing(arms)
    budgets = {arm.label: statistics.fmean(run.spent["tokens"] for run in arm.runs) for arm in arms}
    budgets = {label: tokens for label, tokens in budgets.items() if tokens}
    if budgets and max(budgets.values()) > BUDGET_TOLERANCE * min(budgets.values()):
        least, most = min(budgets, key=budgets.__getitem__), max(budgets, key=budgets.__getitem__)
        yield (
            f"The budgets differ: {most} generated {budgets[most]:,.0f} tokens a run, and {least} "
            f"{budgets[least]:,.0f}. Give all the same rl.max_tokens."
        )
    if len({frozenset(run.start for run in arm.runs) for arm in arms}) > 1:
        yield "The groups did not start from the same SFT models."
    if (most_problems := max(len(run.test) for run in runs)) > shared_problems:
        yield f"The test sets differ: of up to {most_problems} problems, only the {shared_problems} in all count."
    elif "data.test" in keys:
        yield "The test sets differ in data.test, though not in their ids. Problems are paired by id."
    if {"data.validation", "data.limit.validation"} & {*keys}:
        yield "The validation sets differ, so the curves cannot be compared."
    if lone := [arm.label for arm in arms if len(arm.runs) == 1]:
        yield f"One seed only, so the intervals leave out the luck of its training: {'; '.join(lone)}."
    if len({tuple(arm.seeds) for arm in arms}) > 1:
        yield "The groups do not have the same seeds."
    if len({frozenset(identity(trial["settings"]) for trial in arm.tuning) for arm in arms}) > 1:
        yield "The groups were not tuned over the same values."
    if untimed := [
        arm.label for arm in arms if any(r.harvest["tokens"] and not r.harvest["seconds"] for r in arm.runs)
    ]:
        yield f"The harvest's time is unknown, and so not counted: {'; '.join(untimed)}."
