"""CE-GRPO: branched reinforcement learning for vision-language models.

The names in `__all__` and the `cegrpo` command are the public surface. All else is private and may change.
"""

import pkgutil
from typing import TYPE_CHECKING, Any

from cegrpo.config.loading import load_config
from cegrpo.credit.interface import Method
from cegrpo.runtime.errors import UserError
from cegrpo.tasks.geometry.trace import Trace, parse
from cegrpo.tasks.grading import grade
from cegrpo.tasks.scorer import score
from cegrpo.tasks.tags import Event, ProtocolError
from cegrpo.tasks.task import Task
from cegrpo.types import Group, Problem, Prompt, Score

if TYPE_CHECKING:
    from cegrpo.api.experiment import Experiment
    from cegrpo.api.results import Response, Tree
    from cegrpo.training.losses import Tokens
    from cegrpo.training.losses import clip as clip_loss

__all__ = [
    "Event",
    "Experiment",
    "Group",
    "Method",
    "Problem",
    "Prompt",
    "ProtocolError",
    "Response",
    "Score",
    "Task",
    "Tokens",
    "Trace",
    "Tree",
    "UserError",
    "clip_loss",
    "grade",
    "load_config",
    "parse",
    "score",
]
# Imported when first asked for: every command and every worker of the sandbox imports this file.
_LAZY = {
    "Experiment": "cegrpo.api.experiment:Experiment",
    "Response": "cegrpo.api.results:Response",
    "Tree": "cegrpo.api.results:Tree",
    "Tokens": "cegrpo.training.losses:Tokens",
    "clip_loss": "cegrpo.training.losses:clip",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'cegrpo' has no attribute {name!r}")
    return pkgutil.resolve_name(_LAZY[name])


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})


def _html(shown: Problem | Trace) -> str:
    from cegrpo.api import results

    return results.html(shown)


# These two lie below the code that draws them, so they learn to show themselves here, above both.
Problem._repr_html_ = Trace._repr_html_ = _html  # type: ignore[attr-defined]
