"""Choosing the events at which to fork."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from cegrpo.runtime.errors import UserError

Scores = Float[np.ndarray, " events"]
Kinds = Sequence[str]


# From a valid response's kinds of event and their scores to the indices of its candidates. Training forks at the first.
Selector = Callable[[Kinds, Scores, np.random.Generator, "Selection"], Any]


@dataclasses.dataclass(frozen=True)
class Selection:
    """A selector, by default the paper's, and its settings.

    Attributes:
        margin: By how much a later think's score must beat the first think's.
        explore: The chance that one of the two candidates is replaced by any event.
        kinds: The task's kinds of event. The first is the think, and the second the reference.
    """

    margin: float = 1.0
    explore: float = 0.15
    kinds: tuple[str, ...] = ("think", "reference")
    selector: Selector | None = None

    def choose(self, kinds: Kinds, scores: Scores, rng: np.random.Generator) -> int:
        """The event to fork at. A selector may give just that one, and not a list."""
        given = (self.selector or paper)(kinds, scores, rng, self)
        candidates = np.ravel(given)
        if not len(candidates) or candidates.dtype.kind not in "iu" or not -len(kinds) <= candidates[0] < len(kinds):
            raise UserError(f"harvest.selector gave {given!r} for the events {[*kinds]}, and not the index of one")
        return int(candidates[0])


def z_scores(kinds: Sequence[Kinds], entropies: Sequence[Sequence[float]]) -> list[Scores]:
    """Each response's event entropies, standardized within each kind of event over all responses."""
    all_kinds, values = np.concatenate([[], *kinds]), np.concatenate([[], *entropies])
    scores = np.zeros(len(values))
    for kind in set(all_kinds):
        members = values[all_kinds == kind]
        if members.std() > 1e-9:
            scores[all_kinds == kind] = (members - members.mean()) / members.std()
    return np.split(scores, np.cumsum([len(events) for events in kinds]))[:-1]


def paper(kinds: Kinds, scores: Scores, rng: np.random.Generator, selection: Selection) -> list[int]:
    """The first think unless another stands out, and then the action with the highest score."""
    thinks = [i for i, kind in enumerate(kinds) if kind == selection.kinds[0]]
    actions = [i for i, kind in enumerate(kinds) if kind != selection.kinds[0]]
    candidates = [max(actions, key=scores.__getitem__)] if actions else []
    if thinks:
        best = max(thinks, key=scores.__getitem__)
        candidates.insert(0, best if scores[best] - scores[thinks[0]] > selection.margin else thinks[0])
    if rng.random() < selection.explore:
        candidates[rng.integers(len(candidates))] = int(rng.integers(len(kinds)))
    return candidates


def random(kinds: Kinds, scores: Scores, rng: np.random.Generator, selection: Selection) -> list[int]:
    return rng.permutation(len(kinds))[:2].tolist()


def entropy(kinds: Kinds, scores: Scores, rng: np.random.Generator, selection: Selection) -> list[int]:
    return np.argsort(-scores, kind="stable")[:2].tolist()


def structure(kinds: Kinds, scores: Scores, rng: np.random.Generator, selection: Selection) -> list[int]:
    """The first think and the first reference, or with neither the first event."""
    return [kinds.index(kind) for kind in selection.kinds[:2] if kind in kinds] or [0]


SELECTORS: dict[str, Selector] = {"paper": paper, "random": random, "entropy": entropy, "structure": structure}
