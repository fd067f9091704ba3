"""CE-GRPO's prefixes: cutting them from responses, and storing them."""

import dataclasses
import json
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from cegrpo.credit.selectors import Candidate, Selection, z_scores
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
class Forkable:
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


def forkable(problem: Problem, completion: Completion, events: Sequence[Span]) -> Forkable | None:
    """None for a response with nothing to fork at. An event that opens a response has no prefix, and is left out."""
    spans = [span for span in events if span.start]
    if completion.truncated or not spans:
        return None
    return Forkable(problem.id, completion.ids, completion.entropies, spans)


def candidates(responses: Sequence[Forkable]) -> list[list[Candidate]]:
    """Each response's events as a selector sees them. Their scores are standardized over all the responses."""
    entropies = [[r.entropies[span.start : span.end].mean(dtype=float) for span in r.spans] for r in responses]
    scores = z_scores([response.kinds for response in responses], entropies)
    return [
        [
            Candidate(span.kind, span.text, span.start, span.end, float(entropy), float(score))
            for span, entropy, score in zip(response.spans, own_entropies, own_scores, strict=True)
        ]
        for response, own_entropies, own_scores in zip(responses, entropies, scores, strict=True)
    ]


def cut(responses: Sequence[Forkable], selection: Selection, rng: np.random.Generator) -> list[Prefix]:
    """Each response's ids up to the event that the selector chooses."""
    prefixes = []
    for response, events in zip(responses, candidates(responses), strict=True):
        event = selection.choose(events, rng)
        prefixes.append(Prefix(response.problem, response.kinds[event], response.before(event)))
    return prefixes


def dumps(prefixes: Sequence[Prefix]) -> str:
    return json.dumps({"format": FORMAT, "prefixes": [dataclasses.asdict(prefix) for prefix in prefixes]})


def loads(text: str) -> list[Prefix]:
    pool = json.loads(text)
    files.require_format(pool["format"], FORMAT, "The prefix pool")
    return [Prefix(entry["problem"], entry["event"], tuple(entry["ids"])) for entry in pool["prefixes"]]
