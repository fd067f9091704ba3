"""CE-GRPO: branched reinforcement learning for vision-language models.

The names in `__all__` and the `cegrpo` command are the public surface. All else is private and may change.
"""

from cegrpo.config.loading import load_config
from cegrpo.protocol.trace import Event, ProtocolError, Trace, parse
from cegrpo.reward.grading import grade
from cegrpo.reward.score import Score, score

__all__ = ["Event", "ProtocolError", "Score", "Trace", "grade", "load_config", "parse", "score"]
