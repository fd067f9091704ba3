"""Sampling groups of responses, and scoring them."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jax.typing import DTypeLike

from cegrpo.credit.groups import Group, Start
from cegrpo.prompter import Prompter
from cegrpo.reward.custom import RewardFunction, total
from cegrpo.reward.score import Scorer
from cegrpo.sampling.requests import Completion, Request
from cegrpo.sampling.sampler import Capacity, Sampler
from cegrpo.sampling.tokens import Decoding
from cegrpo.trees import Trunk
from flaxvlm.model import LanguageModel
from flaxvlm.tokenizer import Tokenizer

Sampled = list[tuple[Start, list[Completion]]]


@dataclasses.dataclass(frozen=True)
class Rollouts:
    """The one path from problems to rewards, for evaluation, harvest and RL."""

    prompter: Prompter
    scorer: Scorer
    capacity: Capacity
    dtype: DTypeLike
    reward: RewardFunction = total

    @property
    def tokenizer(self) -> Tokenizer:
        return self.prompter.processor.tokenizer

    def sample(
        self,
        policy: LanguageModel,
        starts: Sequence[Start],
        branches: int,
        decoding: Decoding,
        seed: tuple[int, ...] = (),
    ) -> Sampled:
        """Completes each start whose problem can be used. A prefix counts towards the limit on new tokens."""
        return [*itertools.chain(*self._sample_in_parts(policy, starts, branches, decoding, seed, int))]

    def survey(
        self,
        policy: LanguageModel,
        starts: Sequence[Start],
        branches: int,
        decoding: Decoding,
        seed: tuple[int, ...] = (),
        progress: Callable[[int], object] = int,
    ) -> list[Group]:
        """Samples and scores any number of starts. The groups cannot be trained on: they hold no image features."""
        return [
            dataclasses.replace(group, completions=[_without_features(completion) for completion in group.completions])
            for part in self._sample_in_parts(policy, starts, branches, decoding, seed, progress)
            for group in self.score(part)
        ]

    def _sample_in_parts(
        self,
        policy: LanguageModel,
        starts: Sequence[Start],
        branches: int,
        decoding: Decoding,
        seed: tuple[int, ...],
        progress: Callable[[int], object],
    ) -> Iterator[Sampled]:
        sampler = Sampler(policy, self.tokenizer, self.capacity, self.dtype)
        size = 16 * self.capacity.slots  # Enough to keep the slots full, with few enough images in memory.
        for first in range(0, len(starts), size):
            part = starts[first : first + size]
            trunks = self.prompter.trunks([start.problem for start in part])
            requests = {
                index: Request(
                    trunk.extend(np.array(start.prefix, np.int32)),
                    branches,
                    seed=(*seed, index),
                    max_new_tokens=decoding.max_new_tokens - len(start.prefix),
                )
                for index, (start, trunk) in enumerate(zip(part, trunks, strict=True), first)
                if isinstance(trunk, Trunk)
            }
            completions = sampler.sample(list(requests.values()), decoding, progress)
            yield list(zip([starts[index] for index in requests], completions, strict=True))

    def score(self, sampled: Sampled) -> list[Group]:
        """Rewards each whole response: its prefix, and then what was generated."""
        texts = [[self.tokenizer.decode([*start.prefix, *c.ids.tolist()]) for c in group] for start, group in sampled]
        items = [
            (text, start.problem.answer, start.problem.choices)
            for (start, _), responses in zip(sampled, texts, strict=True)
            for text in responses
        ]
        all_scores = iter(self.scorer.score_all(items))
        groups = []
        for (start, completions), responses in zip(sampled, texts, strict=True):
            scores = [next(all_scores) for _ in responses]
            rewards = [self.reward(text, start.problem, score) for text, score in zip(responses, scores, strict=True)]
            groups.append(Group(start, completions, responses, scores, rewards))
        return groups


def _without_features(completion: Completion) -> Completion:
    trunk = dataclasses.replace(completion.trunk, features=completion.trunk.features[:0].copy())
    return dataclasses.replace(completion, trunk=trunk)


def describe(groups: Sequence[Group]) -> dict[str, float]:
    """Means over all responses."""
    scores = [score for group in groups for score in group.scores]
    completions = [completion for group in groups for completion in group.completions]
    if not scores:
        return {}
    terms = ("valid", "correct", "action_rate", "duplicate", "repetition", "leak")
    return {
        "reward": float(np.mean([reward for group in groups for reward in group.rewards])),
        **{f"reward/{term}": float(np.mean([getattr(score, term) for score in scores])) for term in terms},
        "truncated": float(np.mean([completion.truncated for completion in completions])),
        "entropy": float(np.concatenate([completion.entropies for completion in completions]).mean()),
        "responses": len(completions),
        "tokens/generated": sum(len(completion.ids) for completion in completions),
    }
