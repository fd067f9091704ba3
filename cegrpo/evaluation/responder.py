"""Text in and text out, for measurements that do their own grading."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from cegrpo import hosts
from cegrpo.credit.groups import Start
from cegrpo.data.problem import Problem, Skipped
from cegrpo.evaluation.store import Response
from cegrpo.rollouts import Rollouts
from cegrpo.sampling.tokens import Decoding
from flaxvlm.model import LanguageModel


@dataclasses.dataclass(frozen=True)
class Responder:
    """The weights of `stage` at `step`. Every host makes the same calls, and gets the same answers."""

    rollouts: Rollouts
    policy: LanguageModel
    stage: str
    step: int

    def __call__(
        self, problems: Sequence[Problem], decoding: Decoding, samples: int = 1, seed: tuple[int, ...] = ()
    ) -> list[list[Response] | Skipped]:
        """Each problem's responses, or why it cannot be put to the model."""
        mine = {index: Start(problems[index]) for index in hosts.share([1] * len(problems))}
        decode = self.rollouts.tokenizer.decode
        own: dict[int, Any] = {
            index: [Response(decode(each.ids), len(each.ids), each.truncated) for each in group]
            for part in self.rollouts.sample_in_parts(self.policy, mine, samples, decoding, seed)
            for index, (_, group) in part.items()
        }
        unusable = [index for index in mine if index not in own]
        own |= zip(unusable, self.rollouts.prompter.trunks([problems[index] for index in unusable]), strict=True)
        everyone = collections.ChainMap(*hosts.gather(own, "sharing the texts"))
        return [everyone[index] for index in range(len(problems))]
