"""The numbers of the built-in reward."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RewardWeights:
    """R = clip(correct + action * share of valid actions - penalties, floor, ceiling), or `invalid`."""

    invalid: float = -1.0
    correct: float = 1.0
    action: float = 0.3
    floor: float = -1.0
    ceiling: float = 1.3
    answer_tolerance: float = 0.01  # relative
    duplicate: float = 0.1  # for each repeated action
    duplicate_max: float = 0.3
    repetition_max: float = 0.3  # rises from 0 at the threshold to this when every n-gram is a repeat
    repetition_ngram: int = 8
    repetition_threshold: float = 0.2
    leak: float = 0.3
