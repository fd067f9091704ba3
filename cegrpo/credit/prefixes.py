"""CE-GRPO's prefixes: cutting them from responses, and storing them."""

import collections
import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cegrpo.credit.selectors import Candidate, Selection, z_scores
from cegrpo.runtime import files
from cegrpo.runtime.errors import DataError
from cegrpo.types import Completion, Problem, Span

FORMAT = 1
TRUNCATED = "were cut short"
INVALID = "had no valid event"
OPENING_EVENT = "began with their only event, so that nothing comes before it"
TOO_LATE = "had their event too late"
NO_THINK = "had no event to cut at"
_ADVICE = {
    TRUNCATED: "Raise response.max_tokens",
    INVALID: "Teach the task's form by more SFT, or train with task=freeform",
    OPENING_EVENT: "Ask for several steps, or train without forks: rl.method=grpo and rl.prefix_share=0",
    NO_THINK: "Ask for several steps, or train without forks: rl.method=grpo and rl.prefix_share=0",
    TOO_LATE: "Raise harvest.max_prefix_share or response.max_tokens",
}


@dataclasses.dataclass(frozen=True)
class Prefix:
    """The start of a sampled response to `problem`, cut just before an event of the kind `event`."""

    problem: str
    event: str
    ids: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Forkable:
    """A valid response as far as its last event to fork at, with the mean entropy of each such event."""

    problem: str
    ids: Sequence[int]
    entropies: Sequence[float]
    spans: Sequence[Span]

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Forkable":
        return cls(**{**saved, "spans": [Span(**span) for span in saved["spans"]]})

    @property
    def kinds(self) -> list[str]:
        return [span.kind for span in self.spans]

    def before(self, event: int) -> tuple[int, ...]:
        return tuple(self.ids[: self.spans[event].start])


def forkable(problem: Problem, completion: Completion, events: Sequence[Span]) -> Forkable | None:
    """None for a response with nothing to fork at. An event that opens a response has no prefix, and is left out."""
    spans = [span for span in events if span.start]
    if completion.truncated or not spans:
        return None
    entropies = [float(completion.entropies[span.start : span.end].mean(dtype=float)) for span in spans]
    return Forkable(problem.id, completion.ids[: spans[-1].start].tolist(), entropies, spans)


def why_unforkable(completion: Completion, events: Sequence[Span]) -> str:
    """Of a response that gave no fork."""
    if completion.truncated:
        return TRUNCATED
    if not events:
        return INVALID
    return TOO_LATE if any(span.start for span in events) else OPENING_EVENT


def explain(causes: Sequence[str]) -> str:
    """Why none of some responses gave a fork, from each one's cause, with what to do about the commonest."""
    if not causes:
        return "none of its problems could be used, and skipped/ has the reasons"
    counts = collections.Counter(causes).most_common()
    listed = ", ".join(f"{count} {cause}" for cause, count in counts)
    return f"of {len(causes)} responses, {listed}. {_ADVICE[counts[0][0]]}"


def candidates(responses: Sequence[Forkable]) -> list[list[Candidate]]:
    """Each response's events as a selector sees them. Their scores are standardized over all the responses."""
    entropies = [response.entropies for response in responses]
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
    try:
        pool = json.loads(text)
        files.require_format(pool["format"], FORMAT, "The prefix pool")
        return [Prefix(entry["problem"], entry["event"], tuple(entry["ids"])) for entry in pool["prefixes"]]
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise DataError(f"The prefix pool is damaged: {error!r}") from error
