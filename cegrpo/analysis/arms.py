"""The arms of a comparison: runs that differ only in their seeds. Their names, their tuning and the baseline."""

import dataclasses
import json
import re
import statistics
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from cegrpo.analysis.runs import FinishedRun
from cegrpo.config.keys import defaults
from cegrpo.config.loading import flatten
from cegrpo.runtime import files
from cegrpo.runtime.errors import UserError

T = TypeVar("T")
_METHODS = {"grpo": "GRPO", "tree": "Tree", "vineppo": "VinePPO", "gpo": "GPO", "grpo_ma": "GRPO-MA"}
# The keys that say most about a method, each with its words in a label.
_WORDS = {"rl.prefixes": "{}", "harvest.selector": "{} selector", "rl.group_size": "G={}"}


@dataclasses.dataclass(frozen=True)
class Arm:
    """`tuning` has each choice of the tuned keys that was tried, with its validation accuracy."""

    runs: Sequence[FinishedRun]
    label: str = ""
    tuning: Sequence[Mapping[str, Any]] = ()

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].settings

    @property
    def seeds(self) -> list[tuple[int, int]]:
        return [run.seeds for run in self.runs]

    @property
    def method(self) -> str:
        if self.settings["rl.steps"] == 0:
            return "base" if self.settings["sft.steps"] == 0 else "SFT"
        name = self.settings["rl.method"]
        if name == "grpo" and self.settings["rl.prefix_share"]:
            return "CE-GRPO"
        return _METHODS.get(name, name)


def arms_of(runs: Sequence[FinishedRun], tune: Sequence[str] = ()) -> list[Arm]:
    """Of arms that differ only in the keys `tune`, keeps the one that is best on validation."""
    arms = [Arm(sorted(own, key=lambda run: run.seeds)) for own in group_by(runs, lambda run: identity(run.settings))]
    varied = differing_keys(arms)
    for key in tune:
        if key not in varied:
            raise UserError(f"The runs do not differ in {key}, but in: {', '.join(varied) or 'their seeds'}")
    if tune:
        arms = [_tuned(rivals, tune) for rivals in group_by(arms, lambda arm: identity(arm.settings, tune))]
    labelled = []
    for arm in arms:
        same_method = [other for other in arms if other.method == arm.method]
        labelled.append(dataclasses.replace(arm, label=_label(arm, same_method, tune)))
    return labelled


def baseline(arms: Sequence[Arm], name: str | None) -> Arm:
    """The arm with that label or that run's folder. By default the GRPO that is best on validation, or the first."""
    if name is None:
        grpo = [arm for arm in arms if arm.method == "GRPO"]
        return max(grpo, key=lambda arm: _validated(arm.runs) or 0) if grpo else arms[0]
    named = [arm for arm in arms if arm.label == name]
    if not named:
        named = [arm for arm in arms if _bare(arm.label) == _bare(name)]
    if not named:
        folder = str(files.locate(name))
        named = [arm for arm in arms if any(run.folder == folder for run in arm.runs)]
    if len(named) != 1:
        labels = ", ".join(repr(arm.label) for arm in arms)
        raise UserError(f"The baseline must be a compared run's folder or one of {labels}, which {name!r} is not")
    return named[0]


def differing_keys(arms: Sequence[Arm]) -> list[str]:
    return [key for key in arms[0].settings if len({json.dumps(arm.settings[key]) for arm in arms}) > 1]


def identity(settings: Mapping[str, Any], but: Collection[str] = ()) -> str:
    """Equal for equal settings."""
    return json.dumps({key: value for key, value in settings.items() if key not in but}, sort_keys=True)


def group_by(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """The items with each value of `key`, in the order of their first appearance."""
    found: dict[Hashable, list[T]] = {}
    for item in items:
        found.setdefault(key(item), []).append(item)
    return list(found.values())


def _tuned(rivals: Sequence[Arm], keys: Sequence[str]) -> Arm:
    """They are judged on the seeds that all have, if there are any, so that more may be run for the winner."""
    common_seeds = set.intersection(*(set(arm.seeds) for arm in rivals))
    accuracies = []
    for arm in rivals:
        accuracy = _validated([run for run in arm.runs if run.seeds in common_seeds] or arm.runs)
        if accuracy is None:
            raise UserError(f"{arm.runs[0].folder} has no validation accuracy to tune by")
        accuracies.append(accuracy)
    best = rivals[accuracies.index(max(accuracies))]
    tuning = [
        {"settings": {key: arm.settings[key] for key in keys}, "validation": accuracy, "kept": arm is best}
        for arm, accuracy in zip(rivals, accuracies, strict=True)
    ]
    return dataclasses.replace(best, tuning=tuning)


def _validated(runs: Sequence[FinishedRun]) -> float | None:
    known = [run.validated for run in runs if run.validated is not None]
    return statistics.fmean(known) if len(known) == len(runs) else None


def _label(arm: Arm, same_method: Sequence[Arm], tuned: Collection[str]) -> str:
    """The method, and as many of its settings as tell it from the method's other arms."""
    usual, varied = flatten(defaults()), differing_keys(same_method)
    in_order = [key for key in _WORDS if key in varied] + [key for key in varied if key not in _WORDS]
    words, lookalikes = [arm.method], same_method
    for key in in_order:
        if key in tuned:
            continue
        value = arm.settings[key]
        still_alike = [other for other in lookalikes if other.settings[key] == value]
        goes_without_saying = isinstance(value, str | bool) and value == usual[key] and key != "rl.prefixes"
        if len(still_alike) < len(lookalikes) and not goes_without_saying:
            words.append(_in_words(key, value, varied))
        lookalikes = still_alike
    return " ".join(words)


def _in_words(key: str, value: Any, varied: Sequence[str]) -> str:
    """A key of RL goes by its last word, unless another that varies ends in the same."""
    if key in _WORDS:
        return _WORDS[key].format(value)
    last_word = key.rpartition(".")[2]
    namesakes = [other for other in varied if other.rpartition(".")[2] == last_word]
    if key.startswith("rl.") and namesakes == [key]:
        return f"{last_word}={value}"
    return f"{key}={value}"


def _bare(label: str) -> str:
    return re.sub(r"[\s,]+", "", label).casefold()
