"""The one way to sample: from prompts to scored groups, for RL, the harvest, tests and benchmarks alike."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future

import numpy as np
from jax.typing import DTypeLike

from cegrpo.rollout.encoder import PromptEncoder
from cegrpo.runtime import multihost
from cegrpo.sampling.config import SamplerConfig
from cegrpo.sampling.drafts import NgramTable
from cegrpo.sampling.logits import SamplingParams
from cegrpo.sampling.sampler import Sampler
from cegrpo.tasks.scorer import Scorer
from cegrpo.tasks.task import Task
from cegrpo.tasks.verl_rewards import Scored
from cegrpo.types import NO_TRUNK, Completion, Group, Prompt, Request, Score, Skipped, Span, Trunk
from flaxvlm.model import LanguageModel
from flaxvlm.tokenizer import Tokenizer

Progress = Callable[[int], object]  # Is told how many more of this host's responses have ended.


def unwatched(ended: int) -> None:
    """The `Progress` of a call that nobody watches."""


@dataclasses.dataclass(frozen=True)
class Environment:
    """All that sampling and scoring need besides the weights.

    Attributes:
        ngrams: What drafts start from.
    """

    encoder: PromptEncoder
    scorer: Scorer
    sampler_config: SamplerConfig
    dtype: DTypeLike
    ngrams: NgramTable | None = None

    @property
    def tokenizer(self) -> Tokenizer:
        return self.encoder.processor.tokenizer

    @property
    def task(self) -> Task:
        return self.scorer.task

    def events(self, ids: Sequence[int] | np.ndarray) -> list[Span]:
        """Of a whole response. An invalid one has none."""
        return self.task.spans(self.tokenizer.pieces(ids))


class Rollout:
    """Grows groups from one set of weights. A credit method calls it, and all hosts make the same calls.

    A branch's draws depend on `seed` and on its prompt's path, and so not on which host has it.

    Attributes:
        history: The groups of each call.
        unfit: The problems that made no prompt.
        seconds: Spent sampling, and then waiting for the rewards that were not ready by then.
    """

    def __init__(
        self,
        env: Environment,
        policy: LanguageModel,
        params: SamplingParams,
        seed: tuple[int, ...] = (),
        shuffle_rewards: bool = False,
    ) -> None:
        began = time.perf_counter()
        self._env, self._params, self._seed, self._shuffle_rewards = env, params, seed, shuffle_rewards
        self.sampler = Sampler(policy, env.tokenizer, env.sampler_config, env.dtype, env.ngrams)
        self.rng = np.random.default_rng(seed)
        self.history: list[list[Group]] = []
        self.unfit: list[Skipped] = []
        self.seconds = {"sample": time.perf_counter() - began, "score": 0.0}

    def __call__(self, prompts: Sequence[Prompt], branches: int, keep: bool = False) -> list[Group]:
        """All hosts' groups, in order. Only this host's have their trunks, and it forks only those."""
        local = [prompt for prompt in prompts if prompt.parent is None or prompt.parent.trunk]
        results = [result for _, result in self.local_groups(local, branches, keep)]
        own, unfit = usable(results), [result for result in results if isinstance(result, Skipped)]

        began = time.perf_counter()
        told = multihost.allgather(([*map(_portable, own)], unfit), "sharing the rewards")
        everyone = [groups for groups, _ in told]
        self.unfit += [row for _, rows in told for row in rows]
        self.seconds["score"] += time.perf_counter() - began
        by_path = {group.prompt.path: group for group in itertools.chain(*everyone, own)}
        if len(by_path) < sum(map(len, everyone)):
            raise ValueError("Two prompts of one call have the same path, and so would draw the same: give each once")
        groups = [by_path[path] for path in sorted(by_path)]

        if self._shuffle_rewards:
            groups = _shuffled(groups, self.rng)
        self.history.append(groups)
        return list(groups)

    def events(self, completion: Completion) -> list[Span]:
        return self._env.events(completion.ids)

    def openings(self, completion: Completion) -> list[int]:
        return self._env.task.openings(self._env.tokenizer.pieces(completion.ids))

    def local_groups(
        self,
        prompts: Sequence[Prompt],
        branches: int,
        keep: bool = False,
        score: bool = True,
        progress: Progress = unwatched,
    ) -> Iterator[tuple[Prompt, Group | Skipped]]:
        """This host's prompts, each with its group or why it has none.

        They go a part at a time: enough to keep the slots full, with few enough images in memory.
        """
        size = self.sampler.part_size
        for start in range(0, max(multihost.allgather(len(prompts), "counting the prompts")), size):
            began, requests = time.perf_counter(), {}
            for prompt, request in self._requests(prompts[start : start + size], branches, keep):
                if isinstance(request, Skipped):
                    yield prompt, request
                else:
                    requests[request] = prompt
            groups, scores = self._sample(requests, score, progress)
            self.seconds["sample"] += time.perf_counter() - began

            began = time.perf_counter()
            groups = self._rewarded(groups, scores) if score else groups
            self.seconds["score"] += time.perf_counter() - began
            yield from ((group.prompt, group) for group in groups)

    def _requests(
        self, prompts: Sequence[Prompt], branches: int, keep: bool
    ) -> Iterator[tuple[Prompt, Request | Skipped]]:
        """A prefix counts towards the token limit. A later call draws afresh, even from the same path."""
        trunks = iter(self._env.encoder.encode([prompt.problem for prompt in prompts if prompt.parent is None]))
        call = [len(self.history)] if self.history else []
        for prompt in prompts:
            if prompt.parent is not None:
                request = prompt.parent.fork(prompt.path[-1], branches)
            elif isinstance(trunk := next(trunks), Trunk):
                request = Request(trunk.extend(np.array(prompt.prefix, np.int32)), branches)
            else:
                yield prompt, trunk
                continue
            seed, room = (*self._seed, *prompt.path, *call), self._params.max_new_tokens - len(prompt.prefix)
            yield prompt, dataclasses.replace(request, seed=seed, max_new_tokens=room, keep=keep)

    def _sample(
        self, requests: Mapping[Request, Prompt], score: bool, progress: Progress
    ) -> tuple[list[Group], dict[Completion, Future[Score]]]:
        """Each whole response, prefix included, is scored from the moment it ends, while the others still decode."""
        texts: dict[Completion, str] = {}
        scores: dict[Completion, Future[Score]] = {}

        def on_end(request: Request, branch: int, completion: Completion) -> None:
            prompt = requests[request]
            texts[completion] = self._env.tokenizer.decode([*prompt.prefix, *completion.ids.tolist()])
            if score:
                scores[completion] = self._env.scorer.start(texts[completion], prompt.problem, completion.truncated)

        sampled = self.sampler.sample(list(requests), self._params, progress, on_end)
        groups = [
            Group(prompt, completions, [texts[completion] for completion in completions], scores=[], rewards=[])
            for prompt, completions in zip(requests.values(), sampled, strict=True)
        ]
        return groups, scores

    def _rewarded(self, groups: Sequence[Group], scores: Mapping[Completion, Future[Score]]) -> list[Group]:
        scored = [
            Scored(response, group.prompt.problem, scores[c].result(), len(group.prompt.prefix) + len(c.ids))
            for group in groups
            for response, c in zip(group.responses, group.completions, strict=True)
        ]
        rewards, finished = iter(self._env.scorer.rewards(scored)), []
        for group in groups:
            own_scores = [scores[completion].result() for completion in group.completions]
            own = [next(rewards) for _ in group.completions]
            terms = [{**score.terms, **reward.terms} for score, reward in zip(own_scores, own, strict=True)]
            totals = [reward.total for reward in own]
            finished.append(dataclasses.replace(group, scores=own_scores, rewards=totals, reward_terms=terms))
        return finished


def sample_all(
    env: Environment,
    policy: LanguageModel,
    prompts: Sequence[Prompt],
    branches: int,
    params: SamplingParams,
    seed: tuple[int, ...] = (),
    score: bool = True,
    progress: Progress = unwatched,
    numbers: Sequence[int] | None = None,
) -> list[Group | Skipped]:
    """Each prompt's group, or why it has none. All hosts give all the prompts, and share the work.

    The groups have no trunks to train on. A prompt's draws follow from `seed` and its number, by default its index, so
    a long list may be sampled a part at a time.
    """
    numbers = range(len(prompts)) if numbers is None else numbers
    local = numbered({numbers[index]: prompts[index] for index in multihost.local_indices([1] * len(prompts))})
    own = {
        prompt.path[0]: _portable(group) if isinstance(group, Group) else group
        for prompt, group in Rollout(env, policy, params, seed).local_groups(local, branches, False, score, progress)
    }
    everyone = {
        number: group for part in multihost.allgather(own, "sharing the responses") for number, group in part.items()
    }
    results = [everyone[number] for number in numbers]
    return [
        dataclasses.replace(result, prompt=prompt) if isinstance(result, Group) else result
        for result, prompt in zip(results, prompts, strict=True)
    ]


def usable(results: Sequence[Group | Skipped]) -> list[Group]:
    return [result for result in results if isinstance(result, Group)]


def numbered(prompts: Mapping[int, Prompt]) -> list[Prompt]:
    """Prompts that know their numbers in a batch."""
    return [dataclasses.replace(prompt, path=(number,)) for number, prompt in prompts.items()]


def _shuffled(groups: Sequence[Group], rng: np.random.Generator) -> list[Group]:
    """A control: each prompt's rewards go to the wrong branches. Its forks pool theirs, or each would keep its mean."""
    shuffled = []
    for _, of_a_prompt in itertools.groupby(groups, lambda group: group.prompt.path[:1]):
        own = list(of_a_prompt)
        rewards = rng.permutation([reward for group in own for reward in group.rewards]).reshape(len(own), -1)
        shuffled += [dataclasses.replace(group, rewards=row.tolist()) for group, row in zip(own, rewards, strict=True)]
    return shuffled


def _portable(group: Group) -> Group:
    """The group without its image and the tower's features, which are nearly all its size."""
    problem = dataclasses.replace(group.prompt.problem, image=None)
    prompt = dataclasses.replace(group.prompt, problem=problem, parent=None)
    completions = [dataclasses.replace(completion, trunk=NO_TRUNK) for completion in group.completions]
    return dataclasses.replace(group, prompt=prompt, completions=completions)
