"""Sampling groups of responses, and scoring them."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future

import numpy as np
from jax.typing import DTypeLike

from cegrpo import hosts
from cegrpo.credit.groups import Group, Start
from cegrpo.prompter import Prompter
from cegrpo.protocol.spans import Span
from cegrpo.reward.custom import RewardFunction, total
from cegrpo.reward.score import Score
from cegrpo.sampling.capacity import Capacity
from cegrpo.sampling.drafts import NgramTable
from cegrpo.sampling.requests import Completion, Request
from cegrpo.sampling.sampler import Sampler
from cegrpo.sampling.tokens import Decoding
from cegrpo.tasks import GEOMETRY, AnyScorer, Rules
from cegrpo.trees import NO_TRUNK, Trunk
from flaxvlm.model import LanguageModel
from flaxvlm.tokenizer import Tokenizer

Progress = Callable[[int], object]
Sampled = list[tuple[Start, list[Completion]]]


@dataclasses.dataclass(frozen=True)
class Rollouts:
    """The one path from problems to rewards, for evaluation, harvest and RL. All hosts take it together."""

    prompter: Prompter
    scorer: AnyScorer
    capacity: Capacity
    dtype: DTypeLike
    reward: RewardFunction = total
    task: Rules = GEOMETRY
    ngrams: NgramTable | None = None

    @property
    def tokenizer(self) -> Tokenizer:
        return self.prompter.processor.tokenizer

    def survey(
        self,
        policy: LanguageModel,
        starts: Sequence[Start],
        branches: int,
        decoding: Decoding,
        seed: tuple[int, ...] = (),
        progress: Progress = int,
    ) -> list[Group]:
        """Samples and scores any number of starts, shared among the hosts. The groups have no trunks to train on."""
        mine = numbered({index: starts[index] for index in hosts.share([1] * len(starts))})
        explorer = Explorer(self, policy, decoding, seed)
        own = [_portable(group) for group in explorer.own_groups(mine, branches, progress=progress)]
        return _in_order(hosts.gather(own, "sharing the responses"))

    def sample_in_parts(
        self,
        policy: LanguageModel,
        starts: Mapping[int, Start],
        branches: int,
        decoding: Decoding,
        seed: tuple[int, ...],
    ) -> Iterator[dict[int, tuple[Start, list[Completion]]]]:
        """Completes this host's starts, by their places, and scores nothing."""
        for part in Explorer(self, policy, decoding, seed).sample(numbered(starts), branches):
            yield {start.place[0]: (start, completions) for start, completions in part}


class Explorer:
    """Grows groups from one set of weights, and keeps count of what that costs. A credit method calls it.

    A branch's draws depend on its start's place in the whole batch, and so not on which host has it.

    Attributes:
        sampled: The groups of each call.
        seconds: Spent sampling, and then waiting for the rewards that were not ready by then.
    """

    def __init__(
        self,
        rollouts: Rollouts,
        policy: LanguageModel,
        decoding: Decoding,
        seed: tuple[int, ...] = (),
        shuffle_rewards: bool = False,
    ) -> None:
        began = time.perf_counter()
        self._rollouts, self._decoding, self._seed, self._shuffle = rollouts, decoding, seed, shuffle_rewards
        self._sampler = Sampler(policy, rollouts.tokenizer, rollouts.capacity, rollouts.dtype, rollouts.ngrams)
        self.rng = np.random.default_rng(seed)
        self.sampled: list[list[Group]] = []
        self.seconds = {"sample": time.perf_counter() - began, "score": 0.0}

    def __call__(self, starts: Sequence[Start], branches: int, keep: bool = False) -> list[Group]:
        """All hosts' groups, in order. Only its own have their trunks, and it forks only those."""
        own = list(self.own_groups([s for s in starts if not s.parent or s.parent.trunk], branches, keep))
        began = time.perf_counter()
        groups = _in_order([*hosts.gather([*map(_portable, own)], "sharing the rewards"), own])
        self.seconds["score"] += time.perf_counter() - began
        if self._shuffle:  # A control: the same advantages, given to the wrong branches.
            groups = [dataclasses.replace(g, rewards=self.rng.permutation(g.rewards).tolist()) for g in groups]
        self.sampled.append(groups)
        return list(groups)

    @property
    def tokens_per_pass(self) -> float:
        """The mean that a live branch drew, over all hosts. Without drafts it is 1."""
        scheduler = self._sampler.scheduler
        return scheduler.tokens / max(scheduler.branch_passes, 1)

    def events(self, completion: Completion) -> list[Span]:
        return self._rollouts.task.spans(self._rollouts.tokenizer.pieces(completion.ids))

    def own_groups(
        self, starts: Iterable[Start], branches: int, keep: bool = False, progress: Progress = int
    ) -> Iterator[Group]:
        """Each whole response, prefix included, is scored from the moment it ends, while the others still decode."""
        rollouts = self._rollouts
        scoring: dict[Completion, tuple[str, Future[Score]]] = {}

        def start_scoring(start: Start, completion: Completion) -> None:
            text = rollouts.tokenizer.decode([*start.prefix, *completion.ids.tolist()])
            scoring[completion] = (text, rollouts.scorer.start(text, start.problem))

        for part in self.sample(starts, branches, keep, progress, start_scoring):
            began = time.perf_counter()
            for start, completions in part:
                texts, futures = zip(*map(scoring.pop, completions), strict=True)
                scores = [future.result() for future in futures]
                rewards = [rollouts.reward(text, start.problem, s) for text, s in zip(texts, scores, strict=True)]
                yield Group(start, completions, list(texts), scores, rewards)
            self.seconds["score"] += time.perf_counter() - began

    def sample(
        self,
        starts: Iterable[Start],
        branches: int,
        keep: bool = False,
        progress: Progress = int,
        on_end: Callable[[Start, Completion], object] = lambda start, completion: None,
    ) -> Iterator[Sampled]:
        """Completes each start whose problem can be used, a part at a time."""
        waiting, by_request = iter(starts), dict[Request, Start]()

        def ended(request: Request, branch: int, completion: Completion) -> None:
            on_end(by_request[request], completion)

        # Enough at a time to keep the slots full, with few enough images in memory.
        while True:
            part = list(itertools.islice(waiting, self._sampler.part_size))
            if not any(hosts.gather(bool(part), "counting the prompts")):
                return
            began = time.perf_counter()
            by_request = dict(self._requests(part, branches, keep))
            completions = self._sampler.sample(list(by_request), self._decoding, progress, ended)
            self.seconds["sample"] += time.perf_counter() - began
            yield list(zip(by_request.values(), completions, strict=True))

    def _requests(self, starts: Sequence[Start], branches: int, keep: bool) -> Iterator[tuple[Request, Start]]:
        """A prefix counts towards the token limit. A later call draws afresh, even from the same place."""
        prompts = iter(self._rollouts.prompter.trunks([start.problem for start in starts if not start.parent]))
        call = [len(self.sampled)] if self.sampled else []
        for start in starts:
            if start.parent:
                request = start.parent.fork(start.place[-1], branches)
            elif isinstance(prompt := next(prompts), Trunk):
                request = Request(prompt.extend(np.array(start.prefix, np.int32)), branches)
            else:
                continue
            seed, room = (*self._seed, *start.place, *call), self._decoding.max_new_tokens - len(start.prefix)
            yield dataclasses.replace(request, seed=seed, max_new_tokens=room, keep=keep), start


def numbered(starts: Mapping[int, Start]) -> list[Start]:
    """Starts that know their places in a batch."""
    return [dataclasses.replace(start, place=(place,)) for place, start in starts.items()]


def _portable(group: Group) -> Group:
    """The group without its image and the tower's features, which are nearly all its size."""
    start = dataclasses.replace(group.start, problem=dataclasses.replace(group.start.problem, image=None), parent=None)
    completions = [dataclasses.replace(completion, trunk=NO_TRUNK) for completion in group.completions]
    return dataclasses.replace(group, start=start, completions=completions)


def _in_order(parts: Sequence[Sequence[Group]]) -> list[Group]:
    """Of two groups at one place, the later part's counts."""
    groups = {group.start.place: group for part in parts for group in part}
    return [groups[place] for place in sorted(groups)]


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
