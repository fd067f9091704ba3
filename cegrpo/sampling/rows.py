"""Writes trunks into the rows that the model reads, for prefill and training alike."""

from collections.abc import Sequence
from typing import TypeVar

import jax
import numpy as np

from cegrpo.types import Trunk
from flaxvlm.model import Inputs

Row = TypeVar("Row")


def empty_row(length: int, image_tokens: int, like: Trunk) -> Inputs:
    """A row of padding, in which each place sees only itself."""
    return Inputs(
        ids=np.zeros(length, np.int32),
        positions=np.zeros((length, like.positions.shape[1]), np.int32),
        end=np.arange(1, length + 1, dtype=np.int32),
        image_slots=np.full(length, -1, np.int32),
        features=np.zeros((image_tokens, *like.features.shape[1:]), like.features.dtype),
    )


def write_trunk(row: Inputs, trunk: Trunk, start: int = 0, slot: int = 0) -> slice:
    """Writes all but the trunk's last token, which is its branches' first input. Returns the places taken."""
    row.features[slot : slot + len(trunk.image_at)] = trunk.features
    return write_ids(row, trunk, start, slot)


def write_ids(row: Inputs, trunk: Trunk, start: int, slot: int) -> slice:
    """The same without the image's features, whose slots begin at `slot`."""
    span = slice(start, start + len(trunk) - 1)
    row.ids[span], row.positions[span], row.end[span] = trunk.ids[:-1], trunk.positions[:-1], span.stop
    row.image_slots[start + trunk.image_at] = slot + np.arange(len(trunk.image_at))
    return span


def stack(rows: Sequence[Row]) -> Row:
    return jax.tree.map(lambda *arrays: np.stack(arrays), *rows)
