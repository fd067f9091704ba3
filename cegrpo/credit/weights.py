"""From credited groups to the trees that train: each token's weight is its advantage over a normalizer."""

import collections
import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float

from cegrpo.runtime.errors import UserError
from cegrpo.types import Branch, Completion, Group, Tree

NORMALIZERS = ("group", "batch", "constant", "tree")


def weigh(groups: Sequence[Group], normalizer: str = "group", max_tokens: int = 0, ties: bool = False) -> list[Tree]:
    """A fork hangs in its parent's tree if that is among `groups`, where it must come first.

    Tokens with no advantage add no gradient, so unless the loss asks for `ties`, or a fork needs them, they are left
    out, and with them any tied group. They still count in the normalizer.
    """
    _check(groups)
    present = {completion for group in groups for completion in group.completions}
    forks: dict[Completion, dict[int, tuple[Branch, ...]]] = collections.defaultdict(dict)
    trees = []
    # Backwards, so that a completion's forks are known by the time that it is reached.
    for group, scale in reversed([*zip(groups, _scales(groups, normalizer, max_tokens), strict=True)]):
        branches: tuple[Branch, ...] = ()
        for completion, advantages in zip(group.completions, group.token_advantages, strict=True):
            branches += _chain(completion, advantages, scale, ties, forks[completion])
        if branches and group.prompt.parent in present:
            siblings, at = forks[group.prompt.parent], group.prompt.path[-1]
            siblings[at] = branches + siblings.get(at, ())
        elif branches:
            trees.append(Tree(group.completions[0].trunk, branches))
    return trees[::-1]


def _check(groups: Sequence[Group]) -> None:
    """A method may be the user's own, and a slip here would train on the wrong tokens without a word."""
    place = {completion: index for index, group in enumerate(groups) for completion in group.completions}
    for index, group in enumerate(groups):
        if len(group.token_advantages) != len(group.completions):
            raise UserError("rl.method gave a group with no advantages: return `group.with_advantages(...)`")
        for completion, advantages in zip(group.completions, group.token_advantages, strict=True):
            if len(advantages) > len(completion.ids) or not np.isfinite(advantages).all():
                raise UserError("rl.method gave more advantages than a branch has tokens, or one that is not finite")
        if group.prompt.parent in place and place[group.prompt.parent] > index:
            raise UserError("rl.method gave a fork before the group that it forks: return the parent first")


def _scales(groups: Sequence[Group], normalizer: str, max_tokens: int) -> list[float]:
    """For each group, 1 over its normalizer: the paper's own tokens, DAPO's of the batch, or Dr. GRPO's constant.

    For "tree" it is that constant times the batch's responses, leaving out their forks, which so cannot change it.
    """
    paths = {group.prompt.path for group in groups if group.prompt.path}
    responses = sum(len(group.completions) for group in groups if group.prompt.path[:-2] not in paths)
    tokens = [sum(len(advantages) for advantages in group.token_advantages) for group in groups]
    batch_tokens = sum(count for group, count in zip(groups, tokens, strict=True) if group.weight)
    batch_weight = sum(group.weight for group in groups)
    scales = []
    for group, count in zip(groups, tokens, strict=True):
        if not group.weight or not count:
            scales.append(0.0)
        elif normalizer == "batch":
            scales.append(1 / batch_tokens)
        elif normalizer == "tree":
            scales.append(group.weight / (responses * max_tokens))
        elif normalizer == "constant":
            scales.append(group.weight / (len(group.completions) * max_tokens * batch_weight))
        else:
            scales.append(group.weight / (count * batch_weight))
    return scales


def _chain(
    completion: Completion,
    advantages: Float[np.ndarray, " tokens"],
    scale: float,
    ties: bool,
    forks: Mapping[int, tuple[Branch, ...]],
) -> tuple[Branch, ...]:
    """A completion as links of one weight each, with its forks between them. Past `advantages`, none has one."""
    weights = np.asarray(advantages, float) * scale
    cuts = sorted({0, *(np.flatnonzero(np.diff(weights)) + 1).tolist(), *forks, len(weights)})
    below = forks.get(cuts[-1], ())
    for start, end in reversed(list(itertools.pairwise(cuts))):
        weight = float(weights[start]) if start < len(weights) else 0.0
        trains = bool(weight) or (ties and start < len(weights) and scale > 0)
        if trains or below:
            ids, logprobs = completion.ids[start:end], completion.logprobs[start:end]
            below = (Branch(ids, weight, logprobs, below, scale if trains else 0.0, completion),)
        below += forks.get(start, ())
    return below
