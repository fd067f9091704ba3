"""From credited groups to the trees that train: each token's weight is its advantage over a normalizer."""

import collections
import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float

from cegrpo.credit.groups import Group
from cegrpo.sampling.requests import Completion
from cegrpo.trees import Branch, Tree

NORMALIZERS = ("group", "batch", "constant")


def trees(groups: Sequence[Group], normalizer: str = "group", max_tokens: int = 0, kl: bool = False) -> list[Tree]:
    """A fork hangs in its parent's tree if that is among `groups`, where it must come first.

    Tokens with no advantage add no gradient, so unless the KL term or a fork needs them they are left out, and with
    them any tied group. They still count in the normalizer.
    """
    present = {completion for group in groups for completion in group.completions}
    forks: dict[Completion, dict[int, tuple[Branch, ...]]] = collections.defaultdict(dict)
    result = []
    for group, scale in zip(groups[::-1], _scales(groups, normalizer, max_tokens)[::-1], strict=True):
        branches = tuple(
            branch
            for completion, credit in zip(group.completions, group.credit, strict=True)
            for branch in _chain(completion, credit * scale, scale * kl, forks[completion])
        )
        if branches and group.start.parent in present:
            others, at = forks[group.start.parent], group.start.place[-1]
            others[at] = branches + others.get(at, ())
        elif branches:
            result.append(Tree(group.completions[0].trunk, branches))
    return result[::-1]


def _scales(groups: Sequence[Group], normalizer: str, max_tokens: int) -> list[float]:
    """The paper's mean over each group's tokens, DAPO's over the batch's, or Dr. GRPO's constant."""
    tokens = [sum(map(len, group.credit)) for group in groups]
    if normalizer == "batch":
        counted = [count * bool(group.share) for group, count in zip(groups, tokens, strict=True)]
        return [count and 1 / sum(counted) for count in counted]
    if normalizer == "constant":
        tokens = [len(group.credit) * max_tokens for group in groups]
    shares = sum(group.share for group in groups)
    return [group.share and group.share / (count * shares) for group, count in zip(groups, tokens, strict=True)]


def _chain(
    completion: Completion,
    weights: Float[np.ndarray, " tokens"],
    kl_weight: float,
    forks: Mapping[int, tuple[Branch, ...]],
) -> tuple[Branch, ...]:
    """A completion as links of one weight each, with its forks between them. No fork lies past `weights`."""
    cuts = sorted({0, *(np.flatnonzero(np.diff(weights)) + 1).tolist(), *forks, len(weights)})
    below = forks.get(len(weights), ())
    for start, end in reversed(list(itertools.pairwise(cuts))):
        if weights[start] or kl_weight or below:
            ids, logprobs = completion.ids[start:end], completion.logprobs[start:end]
            below = (Branch(ids, float(weights[start]), logprobs, below, kl_weight),)
        below += forks.get(start, ())
    return below
