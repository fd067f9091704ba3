"""Packs trees depth-first into rows of equal length.

Each place in a row holds an input token and predicts the next. So a trunk stops one token short, and each branch starts
with its own copy of the token before it.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from cegrpo import hosts
from cegrpo.rows import empty_row, stack, write_trunk
from cegrpo.trees import Branch, Tree, Trunk
from flaxvlm.model import Inputs


class Batch(NamedTuple):
    """Packed rows. The arrays after `inputs` list each row's tokens with a weight first, and then padding."""

    inputs: Inputs
    at: Int[np.ndarray, "rows length"]  # The place in the row that predicts the target.
    targets: Int[np.ndarray, "rows length"]
    weights: Float[np.ndarray, "rows length"]
    sampled_logprobs: Float[np.ndarray, "rows length"]


@dataclasses.dataclass(frozen=True)
class Shape:
    """One compiled shape of a micro-batch."""

    rows: int  # On each host.
    length: int
    image_tokens: int  # In a row.


def pack(trees: Sequence[Tree], shapes: Sequence[Shape]) -> Iterator[Batch]:
    """Micro-batches that hold all of this host's `trees`. Every host gets as many, of one shape, if only of padding."""
    own = plans(trees, shapes)
    like = [dataclasses.replace(tree.trunk, features=tree.trunk.features[:0]) for tree in trees[:1]]
    everyone = hosts.gather(({shape: len(rows) for shape, rows in own.items()}, like), "choosing the rows' length")
    shape, count = fewest_places([needs for needs, _ in everyone])
    rows, like = own[shape] + [[]] * (count - len(own[shape])), [trunk for _, trunks in everyone for trunk in trunks]
    for start in range(0, count, shape.rows):
        yield stack([_fill(row, shape, like[0]) for row in rows[start : start + shape.rows]])


def plans(trees: Sequence[Tree], shapes: Sequence[Shape]) -> dict[Shape, list[list[Tree]]]:
    """The rows of `trees` in each shape that can hold them."""
    path = max((len(tree.trunk) - 1 + _depth(tree.branches) for tree in trees), default=0)
    image = max((len(tree.trunk.image_at) for tree in trees), default=0)
    found = {shape: _plan(trees, shape) for shape in shapes if shape.length >= path and shape.image_tokens >= image}
    if not found:
        raise ValueError(f"No row holds a sequence of {path} tokens and an image of {image}: the rows are {shapes}")
    return found


def fewest_places(needs: Sequence[Mapping[Shape, int]]) -> tuple[Shape, int]:
    """From the rows that each host needs in each shape, the cheapest shape that suits all, and its rows on each."""
    counts = {shape: max(host[shape] for host in needs) for shape in needs[0] if all(shape in host for host in needs)}
    return min(counts.items(), key=lambda item: (item[1] * item[0].length, item[0].length))


def places(tree: Tree) -> int:
    """The room that a tree takes in a row."""
    return len(tree.trunk) - 1 + _size(tree.branches)


def _size(branches: Sequence[Branch]) -> int:
    return sum(len(branch.ids) + _size(branch.branches) for branch in branches)


def _depth(branches: Sequence[Branch]) -> int:
    return max((len(branch.ids) + _depth(branch.branches) for branch in branches), default=0)


def _plan(trees: Sequence[Tree], shape: Shape) -> list[list[Tree]]:
    """Puts each tree, longest first, in the emptiest row that has room, so that all devices get like loads."""
    parts = [
        Tree(tree.trunk, branches)
        for tree in trees
        for branches in _split(tree.branches, shape.length - len(tree.trunk) + 1)
    ]
    sized = sorted(((places(part), len(part.trunk.image_at), part) for part in parts), key=lambda item: -item[0])
    count = math.ceil(sum(size for size, _, _ in sized) / shape.length / shape.rows) * shape.rows
    while True:
        rows: list[list[Tree]] = [[] for _ in range(count)]
        room, image_room = np.full(count, shape.length), np.full(count, shape.image_tokens)
        for size, image, part in sized:
            row = np.argmax(np.where(image_room >= image, room, -1))
            if room[row] < size or image_room[row] < image:
                break
            rows[row].append(part)
            room[row] -= size
            image_room[row] -= image
        else:
            return rows
        count += shape.rows


def _split(branches: Sequence[Branch], room: int) -> list[tuple[Branch, ...]]:
    """Sets of branches that each fit `room`. A branch that must be repeated has its weight only the first time."""
    whole = []
    for branch in branches:
        below = _split(branch.branches, room - len(branch.ids)) or [()]
        whole += [
            dataclasses.replace(branch, weight=0.0 if repeat else branch.weight, branches=part)
            for repeat, part in enumerate(below)
        ]
    sets: list[list[Branch]] = []
    for branch in whole:
        if not sets or _size([*sets[-1], branch]) > room:
            sets.append([])
        sets[-1].append(branch)
    return [tuple(members) for members in sets]


def _fill(trees: Sequence[Tree], shape: Shape, like: Trunk) -> Batch:
    row = empty_row(shape.length, shape.image_tokens, like)
    targets, weights, logprobs = (np.zeros(shape.length, dtype) for dtype in (np.int32, np.float32, np.float32))

    def write(branches: Sequence[Branch], start: int, token: int, position: np.ndarray) -> int:
        """Writes branches that follow `token` at `position`, and returns the next free place."""
        for branch in branches:
            count = len(branch.ids)
            span = slice(start, start + count)
            row.ids[span] = np.append(token, branch.ids[:-1])
            row.positions[span] = position + np.arange(count)[:, None]
            targets[span], weights[span] = branch.ids, branch.weight
            logprobs[span] = 0 if branch.logprobs is None else branch.logprobs
            row.end[span] = start = write(branch.branches, span.stop, branch.ids[-1], position + count)
        return start

    start = slot = 0
    for tree in trees:
        trunk = tree.trunk
        span = write_trunk(row, trunk, start, slot)
        row.end[span] = start = write(tree.branches, span.stop, trunk.ids[-1], trunk.positions[-1])
        slot += len(trunk.image_at)
    at = np.argsort(weights == 0, kind="stable").astype(np.int32)
    return Batch(row, at, targets[at], weights[at], logprobs[at])
