"""The arms of a comparison: runs that differ only in their seeds. Their names, their tuning and the baseline."""

import dataclasses
import json
import re
import statistics
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from cegrpo.analysis.runs import Result
from cegrpo.config.keys import defaults
from cegrpo.config.loading import flatten
from cegrpo.runtime import files
from cegrpo.runtime.errors import UserError

T = TypeVar("T")
_METHODS = {"grpo": "GRPO", "vineppo": "VinePPO", "gpo": "GPO", "grpo_ma": "GRPO-MA"}
# The keys that say most about a method, each with its words in a label.
_WORDS = {"rl.prefixes": "{}", "harvest.selector": "{} selector", "rl.group_size": "G={}"}


@dataclasses.dataclass(frozen=True)
class Arm:
    """`tuning` has each choice of the tuned keys that was tried, with its validation accuracy."""

    runs: Sequence[Result]
    label: str = ""
    tuning: Sequence[Mapping[str, Any]] = ()

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].settings

    @property
    def seeds(self) -> list[tuple[int, int]]:
        return [run.seeds for run in self.runs]


def gather(runs: Sequence[Result], tune: Sequence[str] = ()) -> list[Arm]:
    """Of arms that differ only in the keys `tune`, keeps the one that is best on validation."""
    arms = [Arm(sorted(own, key=lambda run: run.seeds)) for own in alike(runs, lambda run: identity(run.settings))]
    if idle := next((key for key in tune if key not in differing(arms)), None):
        raise UserError(f"The runs do not differ in {idle}, but in: {', '.join(differing(arms)) or 'their seeds'}")
    if tune:
        arms = [_tuned(rivals, tune) for rivals in alike(arms, lambda arm: identity(arm.settings, tune))]
    families = {_method(family[0]): family for family in alike(arms, _method)}
    return [dataclasses.replace(arm, label=_label(arm, families[_method(arm)], tune)) for arm in arms]


def baseline(arms: Sequence[Arm], name: str | None) -> Arm:
    """The arm with that label or that run's folder. By default the GRPO that is best on validation, or the first."""
    if name is None:
        plain = [arm for arm in arms if _method(arm) == "GRPO"]
        return max(plain, key=lambda arm: _validated(arm.runs) or 0) if plain else arms[0]
    named = [arm for arm in arms if arm.label == name] or [arm for arm in arms if _bare(arm.label) == _bare(name)]
    named = named or [arm for arm in arms if any(run.folder == str(files.locate(name)) for run in arm.runs)]
    if len(named) != 1:
        labels = ", ".join(repr(arm.label) for arm in arms)
        raise UserError(f"The baseline must be a compared run's folder or one of {labels}, which {name!r} is not")
    return named[0]


def differing(arms: Sequence[Arm]) -> list[str]:
    return [key for key in arms[0].settings if len({json.dumps(arm.settings[key]) for arm in arms}) > 1]


def identity(settings: Mapping[str, Any], but: Collection[str] = ()) -> str:
    return json.dumps({key: value for key, value in settings.items() if key not in but}, sort_keys=True)


def alike(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """The items with each value of `key`, in the order of their first appearance."""
    found: dict[Hashable, list[T]] = {}
    for item in items:
        found.setdefault(key(item), []).append(item)
    return list(found.values())


def _tuned(rivals: Sequence[Arm], keys: Sequence[str]) -> Arm:
    """They are judged on the seeds that all have, if there are any, so that more may be run for the winner."""
    common = set.intersection(*({*arm.seeds} for arm in rivals))
    scores = [_validated([run for run in arm.runs if run.seeds in common] or arm.runs) for arm in rivals]
    if None in scores:
        raise UserError(f"{rivals[scores.index(None)].runs[0].folder} has no validation accuracy to tune by")
    best = max(range(len(rivals)), key=lambda index: scores[index] or 0)
    tuning = [
        {"settings": {key: arm.settings[key] for key in keys}, "validation": score, "kept": index == best}
        for index, (arm, score) in enumerate(zip(rivals, scores, strict=True))
    ]
    return dataclasses.replace(rivals[best], tuning=tuning)


def _validated(runs: Sequence[Result]) -> float | None:
    known = [run.validated for run in runs if run.validated is not None]
    return statistics.fmean(known) if len(known) == len(runs) else None


def _method(arm: Arm) -> str:
    if arm.settings["rl.steps"] == 0:
        return "base" if arm.settings["sft.steps"] == 0 else "SFT"
    method = arm.settings["rl.method"]
    return "CE-GRPO" if method == "grpo" and arm.settings["rl.prefix_share"] else _METHODS.get(method, method)


def _label(arm: Arm, family: Sequence[Arm], tuned: Collection[str]) -> str:
    """The method, and as many of its settings as tell it from the method's other arms."""
    words, usual, keys = [_method(arm)], flatten(defaults()), differing(family)
    leaves = [key.rpartition(".")[2] for key in keys]
    for key in [key for key in dict.fromkeys([*_WORDS, *keys]) if key in keys and key not in tuned]:
        value, leaf = arm.settings[key], key.rpartition(".")[2]
        rest = [other for other in family if other.settings[key] == value]
        unsaid = isinstance(value, str | bool) and value == usual[key] and key != "rl.prefixes"
        if len(rest) < len(family) and not unsaid:
            short = key.startswith("rl.") and leaves.count(leaf) == 1
            words.append(_WORDS[key].format(value) if key in _WORDS else f"{leaf if short else key}={value}")
        family = rest
    return " ".join(words)


def _bare(label: str) -> str:
    return re.sub(r"[\s,]+", "", label).casefold()
