"""Scores a policy by one greedy response to each problem."""

import dataclasses
import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image
from tqdm.auto import tqdm

from cegrpo.data.images import open_image
from cegrpo.rollout.rollout import Environment, sample_all
from cegrpo.runtime import multihost
from cegrpo.sampling.logits import SamplingParams
from cegrpo.tasks.tags import final_answer
from cegrpo.types import Group, Problem, Prompt, Skipped
from flaxvlm.model import LanguageModel

_MAX_TAGS, _MAX_TAG_CHARACTERS = 32, 64


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What came of one problem. One that could not be put to the model has no response, and is wrong.

    `events` is 0 where the structure is invalid. `tags` is the problem's small metadata, to split results by.
    """

    id: str
    response: str | None
    reward: float
    answer: str | None = None
    correct: bool = False
    valid: bool = False
    action_rate: float = 0.0
    truncated: bool = False
    events: int = 0
    tokens: int = 0
    tags: dict[str, str | float] = dataclasses.field(default_factory=dict)


def evaluate(
    env: Environment, policy: LanguageModel, problems: Sequence[Problem], max_new_tokens: int
) -> list[Outcome]:
    prompts, params = [*map(Prompt, problems)], SamplingParams(max_new_tokens)
    with tqdm(
        desc="evaluate", total=len(prompts) // multihost.count(), unit="problem", leave=False, disable=None
    ) as bar:
        results = sample_all(env, policy, prompts, 1, params, progress=bar.update)
    return [_outcome(env, problem, result) for problem, result in zip(problems, results, strict=True)]


def _outcome(env: Environment, problem: Problem, group: Group | Skipped) -> Outcome:
    """A response's one answer is graded even where the rest of its structure is invalid."""
    if isinstance(group, Skipped):
        return Outcome(problem.id, None, env.scorer.weights.invalid, tags=_tags(problem))
    (response,), (score,), (completion,) = group.responses, group.scores, group.completions
    answer = final_answer(response)
    return Outcome(
        problem.id,
        response,
        group.rewards[0],
        answer,
        correct=score.correct if score.valid else answer is not None and env.scorer.is_right(answer, problem),
        valid=score.valid,
        action_rate=score.action_rate,
        truncated=completion.truncated,
        events=len(env.task.events(response)),
        tokens=len(completion.ids),
        tags=_tags(problem),
    )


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


def _tags(problem: Problem) -> dict[str, str | float]:
    """Finite numbers, truth values and short texts. A worked solution is no tag, however short."""

    def small(value: Any) -> bool:
        if isinstance(value, str):
            return len(value) <= _MAX_TAG_CHARACTERS
        return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))

    return dict(
        [(key, value) for key, value in problem.metadata.items() if key != "solution" and small(value)][:_MAX_TAGS]
    )
