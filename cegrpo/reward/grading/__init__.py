"""Rule-based grading of a final answer against its reference."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

_NUMBER = re.compile(r"-?\d{1,15}(?:\.\d{1,20})?")


def grade(prediction: str, reference: str, choices: Sequence[str] | None = None, *, tolerance: float = 0.01) -> bool:
    """Whether `prediction` gives the answer `reference`, which with `choices` is the right option's letter."""
    prediction, reference = (re.sub(r"[\s$°]", "", text) for text in (prediction, reference))
    if choices:
        options = dict(zip(ascii_uppercase, choices, strict=False))
        if reference.upper() not in options:
            raise ValueError(f"reference {reference!r} is no letter of the {len(choices)} choices")
        if prediction.strip("().").upper() in options:
            return prediction.strip("().").upper() == reference.upper()
        return grade(prediction, options[reference.upper()], tolerance=0)
    if _NUMBER.fullmatch(prediction) and _NUMBER.fullmatch(reference):
        return abs(float(prediction) - float(reference)) <= tolerance * abs(float(reference))
    return bool(prediction) and prediction == reference
