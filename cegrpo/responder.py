"""Text in and text out, for measurements that do their own grading."""

import dataclasses
from collections.abc import Sequence

from cegrpo.credit.groups import Start
from cegrpo.data.problem import Problem, Skipped
from cegrpo.rollouts import Rollouts
from cegrpo.sampling.tokens import Decoding
from flaxvlm.model import LanguageModel


@dataclasses.dataclass(frozen=True)
class Reply:
    text: str
    tokens: int
    truncated: bool


@dataclasses.dataclass(frozen=True)
class Responder:
    """The weights of `stage` at `step`. Every host makes the same calls, and gets the same answers."""

    rollouts: Rollouts
    policy: LanguageModel
    stage: str
    step: int

    def __call__(
        self, problems: Sequence[Problem], decoding: Decoding, samples: int = 1, seed: tuple[int, ...] = ()
    ) -> list[list[Reply] | Skipped]:
        """Each problem's replies, or why it cannot be put to the model."""
        sampled = self.rollouts.sample(self.policy, [*map(Start, problems)], samples, decoding, seed)
        replies = {
            start.problem: [Reply(self.rollouts.tokenizer.decode(c.ids), len(c.ids), c.truncated) for c in group]
            for start, group in sampled
        }
        return [replies.get(p) or self.rollouts.prompter.trunks([p])[0] for p in problems]  # type: ignore[misc]
