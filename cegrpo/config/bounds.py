"""The values that a config key may take."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from cegrpo.runtime import seams


class Bound(NamedTuple):
    """`text` completes "must be". A bound that `names_code` takes `FILE.py:NAME` and `MODULE:NAME` too."""

    text: str
    holds: Callable[[Any], bool]
    names_code: bool = False


ANY = Bound("", lambda value: True)
SET = Bound("set", bool)
FINITE = Bound("finite", math.isfinite)
POSITIVE = Bound("above 0", lambda value: 0 < value < math.inf)
NOT_NEGATIVE = Bound("0 or more", lambda value: 0 <= value < math.inf)
SHARE = Bound("from 0 to 1", lambda value: 0 <= value <= 1)
BELOW_ONE = Bound("at least 0 and below 1", lambda value: 0 <= value < 1)
PROPER_SHARE = Bound("above 0 and below 1", lambda value: 0 < value < 1)
SEED = Bound("from 0 to 2**32 - 1", lambda value: 0 <= value < 2**32)
AXIS = Bound("above 0, or -1 for the remaining devices", lambda value: value > 0 or value == -1)
STEPS = Bound("a tuple of steps, from 1", lambda steps: all(isinstance(step, int) and step > 0 for step in steps))
TEXTS = Bound("a tuple of different texts", lambda texts: len({t for t in texts if isinstance(t, str)}) == len(texts))
ROW_LENGTHS = Bound(
    "a tuple of multiples of 64",
    lambda lengths: bool(lengths) and all(isinstance(n, int) and n > 0 and n % 64 == 0 for n in lengths),
)


def one_of(*names: str) -> Bound:
    return Bound(f"one of {', '.join(names)}", lambda value: value in names)


def seam(*names: str) -> Bound:
    """One of the built-in `names`, or code of the user's."""
    return Bound(seams.forms(names), lambda value: seams.is_name(value, names), names_code=True)
