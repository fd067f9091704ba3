"""CE-GRPO: branched reinforcement learning for vision-language models.

The names in `__all__` and the `cegrpo` command are the public surface. All else is private and may change.
"""

from cegrpo.config.loading import load_config
from cegrpo.data.problem import Problem
from cegrpo.protocol.trace import Event, ProtocolError, Trace, parse
from cegrpo.reward.grading import grade
from cegrpo.reward.score import Score, score
from cegrpo.tasks import Task

__all__ = ["Event", "Problem", "ProtocolError", "Score", "Task", "Trace", "grade", "load_config", "parse", "score"]
