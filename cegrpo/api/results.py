"""What an experiment gives back, and how a notebook shows it."""

import base64
import dataclasses
from collections.abc import Mapping
from html import escape
from typing import Any

from cegrpo.api import session
from cegrpo.tasks.geometry.trace import Trace, render
from cegrpo.tasks.tags import Event, final_answer
from cegrpo.types import Problem, Score


@dataclasses.dataclass(frozen=True, repr=False)
class Response:
    """One whole response to a problem.

    Attributes:
        events: Where `Experiment.fork` can cut it. A response that breaks the protocol has none.
        reward: What RL would give it. This and `score`, which has the terms, are None if the problem has no answer.
        stage: Whose weights wrote it.
        token_ids: As they were sampled.
    """

    problem: Problem
    text: str
    events: tuple[Event, ...]
    reward: float | None
    score: Score | None
    stage: str
    token_ids: tuple[int, ...]
    _entropies: tuple[float, ...]
    _shown_events: list[dict[str, Any]] = dataclasses.field(compare=False)
    _sandbox: Mapping[str, Any] | None = dataclasses.field(compare=False)

    @property
    def answer(self) -> str | None:
        """The text of its one `<answer>`, if it has one."""
        return final_answer(self.text)

    def __repr__(self) -> str:
        reward = "" if self.reward is None else f", reward {self.reward:.3g}"
        return f"<Response to {self.problem.id!r}: {len(self.events)} events, answer {self.answer!r}{reward}>"

    def _repr_html_(self) -> str:
        from cegrpo.report import fragments

        with session.sandbox(self._sandbox) as sandbox:
            posed, events = _posed(self.problem), self._shown_events
            return fragments.trace(
                self.text, events=events, score=self.score, reward=self.reward, sandbox=sandbox, **posed
            )


@dataclasses.dataclass(frozen=True, repr=False)
class Tree:
    """A fork: the `branches`, which are whole responses that all begin with `prefix`, and the advantage of each."""

    prefix: str
    branches: tuple[Response, ...]
    advantages: tuple[float, ...]
    _record: dict[str, Any] = dataclasses.field(compare=False)

    def __repr__(self) -> str:
        rewards = ", ".join(f"{branch.reward:.3g}" for branch in self.branches)
        return f"<Tree on {self.branches[0].problem.id!r}: rewards {rewards}>"

    def _repr_html_(self) -> str:
        from cegrpo.report import fragments

        first = self.branches[0]
        with session.sandbox(first._sandbox) as sandbox:
            return fragments.tree(self._record, image=first.problem.image, sandbox=sandbox)


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """A run's table as text, and in a notebook its table and plot."""

    _table: str
    _plot: bytes

    def __repr__(self) -> str:
        return self._table

    def _repr_html_(self) -> str:
        plot = f'<img src="data:image/png;base64,{base64.b64encode(self._plot).decode()}" alt="The curves of the run">'
        return f"<pre>{escape(self._table)}</pre>{plot}"


def html(shown: Problem | Trace) -> str:
    """No code runs for these, as no config has said how it may."""
    from cegrpo.report import fragments

    if isinstance(shown, Problem):
        return fragments.trace(shown.trace or "", **_posed(shown))
    events = [(event.kind, event.body) for event in shown.events]
    return fragments.trace(render(shown.perception, shown.plan, events, shown.answer))


def _posed(problem: Problem) -> dict[str, Any]:
    return {
        "image": problem.image,
        "question": problem.question,
        "choices": problem.choices,
        "reference": problem.answer,
    }
