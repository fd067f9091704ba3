"""Sampling groups of responses, and scoring them."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from jax.typing import DTypeLike

from cegrpo import hosts
from cegrpo.credit.groups import Group, Start
from cegrpo.prompter import Prompter
from cegrpo.reward.custom import RewardFunction, total
from cegrpo.reward.score import Scorer
from cegrpo.sampling.requests import Completion, Request
from cegrpo.sampling.sampler import Capacity, Sampler
from cegrpo.sampling.tokens import Decoding
from cegrpo.trees import NO_TRUNK, Trunk
from flaxvlm.model import LanguageModel
from flaxvlm.tokenizer import Tokenizer

Sampled = dict[int, tuple[Start, list[Completion]]]  # By the start's place in its batch.


@dataclasses.dataclass(frozen=True)
class Rollouts:
    """The one path from problems to rewards, for evaluation, harvest and RL. All hosts take it together."""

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
        starts: Mapping[int, Start],
        branches: int,
        decoding: Decoding,
        seed: tuple[int, ...] = (),
    ) -> Sampled:
        """Completes each of this host's starts whose problem can be used. A prefix counts towards the token limit."""
        return dict(collections.ChainMap(*self.sample_in_parts(policy, starts, branches, decoding, seed)))

    def score(self, sampled: Sampled) -> list[Group]:
        """Rewards this host's responses, and returns all hosts' groups in order. Only its own have their trunks."""
        own = self._groups(sampled)
        return _in_order([*hosts.gather(_portable(own), "sharing the rewards"), own])

    def survey(
        self,
        policy: LanguageModel,
        starts: Sequence[Start],
        branches: int,
        decoding: Decoding,
        seed: tuple[int, ...] = (),
        progress: Callable[[int], object] = int,
    ) -> list[Group]:
        """Samples and scores any number of starts, shared among the hosts. The groups have no trunks to train on."""
        mine = {index: starts[index] for index in hosts.share([1] * len(starts))}
        own: dict[int, Group] = {}
        for part in self.sample_in_parts(policy, mine, branches, decoding, seed, progress):
            own |= _portable(self._groups(part))
        return _in_order(hosts.gather(own, "sharing the responses"))

    def sample_in_parts(
        self,
        policy: LanguageModel,
        starts: Mapping[int, Start],
        branches: int,
        decoding: Decoding,
        seed: tuple[int, ...],
        progress: Callable[[int], object] = int,
    ) -> Iterator[Sampled]:
        """A start's draws depend on its place in the whole batch, and so not on which host has it."""
        sampler = Sampler(policy, self.tokenizer, self.capacity, self.dtype)
        waiting = iter(starts.items())
        # Enough at a time to keep the slots full, with few enough images in memory.
        while part := dict(itertools.islice(waiting, 16 * self.capacity.slots)):
            trunks = self.prompter.trunks([start.problem for start in part.values()])
            requests = {
                index: Request(
                    trunk.extend(np.array(start.prefix, np.int32)),
                    branches,
                    seed=(*seed, index),
                    max_new_tokens=decoding.max_new_tokens - len(start.prefix),
                )
                for (index, start), trunk in zip(part.items(), trunks, strict=True)
                if isinstance(trunk, Trunk)
            }
            completions = sampler.sample(list(requests.values()), decoding, progress)
            yield {index: (part[index], group) for index, group in zip(requests, completions, strict=True)}

    def _groups(self, sampled: Sampled) -> dict[int, Group]:
        """Rewards each whole response: its prefix, and then what was generated."""
        texts = {
            index: [self.tokenizer.decode([*start.prefix, *completion.ids.tolist()]) for completion in completions]
            for index, (start, completions) in sampled.items()
        }
        items = [
            (text, s.problem.answer, s.problem.grading_choices) for i, (s, _) in sampled.items() for text in texts[i]
        ]
        all_scores = iter(self.scorer.score_all(items))
        groups = {}
        for index, (start, completions) in sampled.items():
            scores = [next(all_scores) for _ in completions]
            rewards = [self.reward(text, start.problem, s) for text, s in zip(texts[index], scores, strict=True)]
            groups[index] = Group(start, completions, texts[index], scores, rewards)
        return groups


def _portable(groups: Mapping[int, Group]) -> dict[int, Group]:
    """The groups without their images and the tower's features, which are nearly all their size."""
    return {
        index: dataclasses.replace(
            group,
            start=Start(dataclasses.replace(group.start.problem, image=None), group.start.prefix),
            completions=[dataclasses.replace(completion, trunk=NO_TRUNK) for completion in group.completions],
        )
        for index, group in groups.items()
    }


def _in_order(parts: Sequence[Mapping[int, Group]]) -> list[Group]:
    """Of two groups at one place, the later part's counts."""
    groups = {index: group for part in parts for index, group in part.items()}
    return [groups[index] for index in sorted(groups)]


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
