"""CE-GRPO's prefixes: cutting them from responses, and storing them."""

import dataclasses
import json
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from cegrpo.credit.selectors import Scores, Selection, z_scores
from cegrpo.runtime import files
from cegrpo.types import Completion, Problem, Span

FORMAT = 1


@dataclasses.dataclass(frozen=True)
class Prefix:
    """The start of a sampled response to `problem`, cut just before an event of the kind `event`."""

    problem: str
    event: str
    ids: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A valid response, with one or more events to fork at."""

    problem: str
    ids: Int[np.ndarray, " length"]
    entropies: Float[np.ndarray, " length"]
    spans: list[Span]

    @property
    def kinds(self) -> list[str]:
        return [span.kind for span in self.spans]

    def before(self, event: int) -> tuple[int, ...]:
        return tuple(self.ids[: self.spans[event].start].tolist())


def candidate(problem: Problem, completion: Completion, events: Sequence[Span]) -> Candidate | None:
    """None for a response with nothing to fork at. An event that opens a response has no prefix, and is left out."""
    spans = [span for span in events if span.start]
    if completion.truncated or not spans:
        return None
    return Candidate(problem.id, completion.ids, completion.entropies, spans)


def event_scores(responses: Sequence[Candidate]) -> list[Scores]:
    """Each event's mean entropy, standardized within its kind over all the responses."""
    entropies = [[r.entropies[span.start : span.end].mean(dtype=float) for span in r.spans] for r in responses]
    return z_scores([response.kinds for response in responses], entropies)


def cut(responses: Sequence[Candidate], selection: Selection, rng: np.random.Generator) -> list[Prefix]:
    """Each response's ids up to its first candidate."""
    prefixes = []
    for response, scores in zip(responses, event_scores(responses), strict=True):
        event = selection.choose(response.kinds, scores, rng)
        prefixes.append(Prefix(response.problem, response.kinds[event], response.before(event)))
    return prefixes


def dumps(prefixes: Sequence[Prefix]) -> str:
    return json.dumps({"format": FORMAT, "prefixes": [dataclasses.asdict(prefix) for prefix in prefixes]})


def loads(text: str) -> list[Prefix]:
    pool = json.loads(text)
    files.require_format(pool["format"], FORMAT, "The prefix pool")
    return [Prefix(entry["problem"], entry["event"], tuple(entry["ids"])) for entry in pool["prefixes"]]
