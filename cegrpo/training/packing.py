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
    """Packed rows. The arrays after `inputs` list each row's tokens with either weight first, and then the rest."""

    inputs: Inputs
    at: Int[np.ndarray, "rows length"]  # The place in the row that predicts the target.
    targets: Int[np.ndarray, "rows length"]
    weights: Float[np.ndarray, "rows length"]
    sampled_logprobs: Float[np.ndarray, "rows length"]
    kl_weights: Float[np.ndarray, "rows length"] | None = None  # Only for an objective with a KL term.


@dataclasses.dataclass(frozen=True)
class Shape:
    """One compiled shape of a micro-batch."""

    rows: int  # On each host.
    length: int
    image_tokens: int  # In a row.


class Part(NamedTuple):
    """What one row holds of a tree: branches as `Tree.walk` gives them, and their size with the trunk."""

    trunk: Trunk
    branches: list[tuple[Branch, int]]
    size: int


def pack(trees: Sequence[Tree], shapes: Sequence[Shape], kl: bool = False) -> Iterator[Batch]:
    """Micro-batches that hold all of this host's `trees`. Every host gets as many, of one shape, if only of padding."""
    own = plans(trees, shapes)
    like = [dataclasses.replace(tree.trunk, features=tree.trunk.features[:0]) for tree in trees[:1]]
    everyone = hosts.gather(({shape: len(rows) for shape, rows in own.items()}, like), "choosing the rows' length")
    shape, count = fewest_places([needs for needs, _ in everyone])
    rows, like = own[shape] + [[]] * (count - len(own[shape])), [trunk for _, trunks in everyone for trunk in trunks]
    for start in range(0, count, shape.rows):
        yield stack([_fill(row, shape, like[0], kl) for row in rows[start : start + shape.rows]])


def plans(trees: Sequence[Tree], shapes: Sequence[Shape]) -> dict[Shape, list[list[Part]]]:
    """The rows of `trees` in each shape that can hold them."""
    path = max((len(tree.trunk) - 1 + at + len(branch.ids) for tree in trees for branch, at in tree.walk()), default=0)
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
    return len(tree.trunk) - 1 + sum(len(branch.ids) for branch, _ in tree.walk())


def _plan(trees: Sequence[Tree], shape: Shape) -> list[list[Part]]:
    """Puts each tree, longest first, in the emptiest row that has room, so that all devices get like loads."""
    parts = sorted((part for tree in trees for part in _split(tree, shape.length)), key=lambda part: -part.size)
    count = math.ceil(sum(part.size for part in parts) / shape.length / shape.rows) * shape.rows
    while True:
        rows: list[list[Part]] = [[] for _ in range(count)]
        room, image_room = np.full(count, shape.length), np.full(count, shape.image_tokens)
        for part in parts:
            image = len(part.trunk.image_at)
            row = np.argmax(np.where(image_room >= image, room, -1))
            if room[row] < part.size or image_room[row] < image:
                break
            rows[row].append(part)
            room[row] -= part.size
            image_room[row] -= image
        else:
            return rows
        count += shape.rows


def _split(tree: Tree, room: int) -> Iterator[Part]:
    """Parts that each fit `room`. A branch that must be repeated has its weights only the first time."""
    path: list[tuple[Branch, int]] = []
    taken: list[tuple[Branch, int]] = []
    size = len(tree.trunk) - 1
    for branch, depth in tree.walk():
        while path and path[-1][1] >= depth:
            path.pop()
        if size + len(branch.ids) > room:
            yield Part(tree.trunk, taken, size)
            taken, size = [(Branch(above.ids, 0.0), at) for above, at in path], len(tree.trunk) - 1 + depth
        path.append((branch, depth))
        taken.append((branch, depth))
        size += len(branch.ids)
    if taken:
        yield Part(tree.trunk, taken, size)


def _fill(parts: Sequence[Part], shape: Shape, like: Trunk, kl: bool) -> Batch:
    row = empty_row(shape.length, shape.image_tokens, like)
    targets, (weights, kl_weights, logprobs) = np.zeros(shape.length, np.int32), np.zeros((3, shape.length), np.float32)
    start = slot = 0
    for trunk, branches, size in parts:
        span, stop = write_trunk(row, trunk, start, slot), start + size
        row.end[start:stop], slot = stop, slot + len(trunk.image_at)
        path: list[tuple[slice, int]] = []
        for branch, depth in branches:
            span = slice(span.stop, span.stop + len(branch.ids))
            while path and path[-1][1] >= depth:
                row.end[path.pop()[0]] = span.start
            row.ids[span] = np.append(targets[path[-1][0].stop - 1] if path else trunk.ids[-1], branch.ids[:-1])
            row.positions[span] = trunk.positions[-1] + depth + np.arange(len(branch.ids))[:, None]
            targets[span], weights[span], kl_weights[span] = branch.ids, branch.weight, kl * branch.kl_weight
            logprobs[span] = 0 if branch.logprobs is None else branch.logprobs
            path.append((span, depth))
        start = stop
    at = np.argsort((weights == 0) & (kl_weights == 0), kind="stable").astype(np.int32)
    return Batch(row, at, targets[at], weights[at], logprobs[at], kl_weights[at] if kl else None)
