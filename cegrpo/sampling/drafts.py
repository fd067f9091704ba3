"""Guesses a branch's next tokens from n-grams: what followed the same few tokens in its own context, or in others.

A guess is only ever checked against the token that is drawn, so a bad one costs time and nothing else.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, UInt32

from flaxvlm.vision import bucket

ORDERS = (1, 2, 3, 4, 6, 9)  # The lengths of the n-grams in the table.
LONGEST = ORDERS[-1]
NO_TOKEN = -1  # Stands before the start of a sequence.
_MULTIPLIER = np.uint32(0x9E3779B1)  # 2**32 over the golden ratio, which spreads hashes over their high bits.


class NgramTable:
    """A hash table from an n-gram to the token that usually follows it. N-grams that collide compete for their cell.

    Attributes:
        cells: Each one's hash and token.
    """

    def __init__(self, response_tokens: int) -> None:
        size = min(512 * bucket(response_tokens), 1 << 19)
        self.cells: UInt32[np.ndarray, "size 2"] = np.zeros((size, 2), np.uint32)
        self._votes = np.zeros(size, np.int64)

    def copy(self) -> "NgramTable":
        return copy.deepcopy(self)

    def add(self, responses: Sequence[Sequence[int] | np.ndarray]) -> None:
        """Each occurrence is a vote. A cell changes hands once a rival has as many as its holder has left."""
        if not responses:
            return
        text = np.concatenate([np.append(np.full(LONGEST, NO_TOKEN), ids) for ids in responses])
        windows = np.lib.stride_tricks.sliding_window_view(text, LONGEST + 1)
        windows = windows[windows[:, -1] != NO_TOKEN]
        following = windows[:, -1].astype(np.uint64)
        pairs = np.concatenate([hashed.astype(np.uint64) << 32 | following for _, hashed in _hashes(windows[:, :-1])])
        pairs, votes = np.unique(pairs, return_counts=True)
        entries = np.stack([pairs >> 32, pairs & 0xFFFFFFFF], 1).astype(np.uint32)
        cell = _cell(entries[:, 0], len(self.cells))

        holds = (self.cells[cell] == entries).all(1)
        self._votes[cell[holds]] += votes[holds]
        rivals = np.flatnonzero(~holds)
        rivals = rivals[np.argsort(-votes[rivals], kind="stable")]
        rivals = rivals[np.unique(cell[rivals], return_index=True)[1]]  # The strongest for each cell.
        margin = votes[rivals] - self._votes[cell[rivals]]
        self.cells[cell[rivals[margin >= 0]]] = entries[rivals[margin >= 0]]
        self._votes[cell[rivals]] = np.maximum(np.abs(margin), 1)


def guess(recent: Int[Array, "slots window"], cells: UInt32[Array, "size 2"], count: int) -> Int[Array, "slots count"]:
    """The tokens likely to follow each row of `recent`. The longer match decides, and on a tie the row's own."""
    tail = recent[:, -LONGEST:]
    for _ in range(count):
        token, length = _own_match(recent, tail)
        for order, hashed in _hashes(tail):
            stored, follower = jnp.unstack(cells[_cell(hashed, len(cells))], axis=1)
            token = jnp.where((stored == hashed) & (order > length), follower.astype(token.dtype), token)
        tail = jnp.concatenate([tail, jnp.maximum(token, 0)[:, None]], 1)
    return tail[:, tail.shape[1] - count :]


def _own_match(recent: Array, tail: Array) -> tuple[Int[Array, " slots"], Int[Array, " slots"]]:
    """What followed the latest of the longest matches of `tail`'s end in `recent`, and that match's length."""
    places = recent.shape[1] - LONGEST
    matches, lengths = jnp.ones((len(recent), places), bool), jnp.zeros((len(recent), places), jnp.int32)
    for back in range(1, LONGEST + 1):
        matches &= recent[:, LONGEST - back : -back] == tail[:, -back, None]
        lengths += matches
    length, place = jnp.divmod((lengths * places + jnp.arange(places)).max(1), places)
    return jnp.take_along_axis(recent, LONGEST + place[:, None], 1)[:, 0], length


def _hashes(tails: Any) -> Iterator[tuple[int, Any]]:
    """Each of ORDERS, with the hash of that many tokens at the end of each row. For NumPy and JAX alike."""
    hashed = np.uint32(1)
    for back in range(1, LONGEST + 1):
        hashed = (hashed ^ hashed >> 15 ^ tails[:, -back].astype(np.uint32) << 1) * _MULTIPLIER
        if back in ORDERS:
            yield back, hashed


def _cell(hashed: Any, size: int) -> Any:
    return hashed >> 33 - size.bit_length()
