"""Scores a policy by one greedy response to each problem."""

import dataclasses
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image
from tqdm.auto import tqdm

from cegrpo import hosts
from cegrpo.credit.groups import Start
from cegrpo.data.images import open_image
from cegrpo.data.problem import Problem
from cegrpo.protocol.trace import final_answer
from cegrpo.reward.grading import grade
from cegrpo.rollouts import Rollouts
from cegrpo.sampling.tokens import Decoding
from flaxvlm.model import LanguageModel


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What came of one problem. One that could not be put to the model has no response, and is wrong."""

    id: str
    response: str | None
    reward: float
    answer: str | None = None
    correct: bool = False
    valid: bool = False
    action_rate: float = 0.0
    truncated: bool = False


def evaluate(
    rollouts: Rollouts, policy: LanguageModel, problems: Sequence[Problem], max_new_tokens: int
) -> list[Outcome]:
    """A response's one answer is graded even where the rest of its structure is invalid."""
    with tqdm(desc="evaluate", total=len(problems) // hosts.count(), unit="problem", leave=False, disable=None) as bar:
        groups = rollouts.survey(policy, [*map(Start, problems)], 1, Decoding(max_new_tokens), progress=bar.update)
    weights = rollouts.scorer.weights
    outcomes = {problem.id: Outcome(problem.id, None, weights.invalid) for problem in problems}
    for group in groups:
        problem, (response,), (score,) = group.start.problem, group.responses, group.scores
        answer = final_answer(response)
        outcomes[problem.id] = Outcome(
            problem.id,
            response,
            group.rewards[0],
            answer,
            correct=answer is not None
            and grade(answer, problem.answer, problem.grading_choices, tolerance=weights.answer_tolerance),
            valid=score.valid,
            action_rate=score.action_rate,
            truncated=group.completions[0].truncated,
        )
    return list(outcomes.values())


def summarize(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    def mean(field: str) -> float:
        return float(np.mean([getattr(outcome, field) for outcome in outcomes]))

    return {
        "accuracy": mean("correct"),
        **{field: mean(field) for field in ("valid", "reward", "action_rate", "truncated")},
        "unclosed": float(np.mean([outcome.answer is None for outcome in outcomes])),
        "problems": len(outcomes),
        "unusable": sum(outcome.response is None for outcome in outcomes),
    }


def blanked(problem: Problem) -> Problem:
    """The problem with a white image of the same size, to measure how much a policy owes to seeing."""
    if problem.image is None:
        return problem
    file = io.BytesIO()
    Image.new("L", open_image(problem.image).size, "white").save(file, "PNG")
    return dataclasses.replace(problem, image=file.getvalue())
