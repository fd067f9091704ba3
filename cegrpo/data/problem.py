"""The record that every reader yields and every stage takes."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any


@dataclasses.dataclass(frozen=True)
class Problem:
    """One question about one image.

    Attributes:
        id: Unique within its source.
        image: A file, the bytes of one, or None for a text-only problem.
        question: Without the choices.
        answer: The reference. With choices, it is the right option's letter, or several as in "A, C". A proof has "".
        choices: The options' texts, without their letters.
        trace: A Code-CoT response to learn from in SFT.
        metadata: The source's other fields, as JSON values, for a custom reward. "solution" is a worked solution.
    """

    id: str
    image: Path | bytes | None = dataclasses.field(repr=False)
    question: str
    answer: str
    choices: tuple[str, ...] | None = None
    trace: str | None = None
    metadata: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)

    @property
    def judge_only(self) -> bool:
        """Whether it is a proof, which only a judge can grade, against `metadata["solution"]`."""
        return not self.answer

    @property
    def grading_choices(self) -> tuple[str, ...] | None:
        """The choices to grade against. Those that only the image shows are not in `choices`, nor in the prompt."""
        return self.choices or tuple(map(str, self.metadata.get("choices_in_image") or ())) or None


@dataclasses.dataclass(frozen=True)
class Skipped:
    """A row that was left out. `id` is "line N" where the row's own is unknown."""

    id: str
    reason: str


class DataError(ValueError):
    """A source, row or image cannot be used. The message says why."""
