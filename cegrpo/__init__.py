"""CE-GRPO: branched reinforcement learning for vision-language models.

The names in `__all__` and the `cegrpo` command are the public surface. All else is private and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from cegrpo.config.loading import load_config
from cegrpo.data.problem import Problem
from cegrpo.protocol.trace import Event, ProtocolError, Trace, parse
from cegrpo.reward.grading import grade
from cegrpo.reward.score import Score, score
from cegrpo.tasks import Task

if TYPE_CHECKING:
    from cegrpo.python.experiment import Experiment
    from cegrpo.python.results import Response, Tree

__all__ = [
    "Event",
    "Experiment",
    "Problem",
    "ProtocolError",
    "Response",
    "Score",
    "Task",
    "Trace",
    "Tree",
    "grade",
    "load_config",
    "parse",
    "score",
]
# Imported when first asked for: every command and every worker of the sandbox imports this file.
_LAZY = {"Experiment": "experiment", "Response": "results", "Tree": "results"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'cegrpo' has no attribute {name!r}")
    return getattr(importlib.import_module(f"cegrpo.python.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})


def _html(shown: Problem | Trace) -> str:
    from cegrpo.python import results

    return results.html(shown)


# These two lie below the code that draws them, so they learn to show themselves here, above both.
Problem._repr_html_ = Trace._repr_html_ = _html  # type: ignore[attr-defined]
