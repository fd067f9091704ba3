"""A model writes its own traces: it answers each problem until a response passes the trace filter."""

import collections
import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath
from tqdm.auto import tqdm

from cegrpo.rollout.rollout import Environment, sample_all
from cegrpo.runtime import multihost
from cegrpo.runtime.lock import Lock
from cegrpo.stages import settings
from cegrpo.stages.setup import Setup
from cegrpo.stages.splits import Split
from cegrpo.synthesis import folder
from cegrpo.synthesis.folder import Rejected
from cegrpo.synthesis.samples import Sample, Samples
from cegrpo.synthesis.trace_filter import rejections
from cegrpo.tasks.scorer import Scorer
from cegrpo.types import Problem, Prompt, Skipped
from flaxvlm.model import LanguageModel

PROBLEMS_PER_SLOT = 16  # In a chunk, which keeps all slots full for most of it. A kill loses at most one chunk.
STREAM = 2**32 - 1  # In the seed, where RL has its step, so that the two draw differently.
log = logging.getLogger(__name__)


def run(setup: Setup, env: Environment, source: str, split: Split, out: epath.Path, attempts: int) -> dict[str, Any]:
    """Fills `out` as the teachers do, and returns the report. All hosts call this together, and the first writes.

    Responses are saved and verdicts are not, so a resumed run samples nothing twice, and filters by today's rules.
    """
    rests_on = _rests_on(setup)
    with contextlib.ExitStack() as stack:
        lock = stack.enter_context(folder.claimed(out, source, rests_on)) if multihost.is_main() else Lock()
        saved = Samples(out) if multihost.is_main() else None
        multihost.allgather(None, "opening the traces' folder", patient=True)
        multihost.assert_equal(rests_on, "their models")
        sampling = _Sampling(setup, env, setup.load_policy(), saved, lock)
        outcomes = _traces(sampling, env.scorer, split.problems, attempts)

        def write() -> dict[str, Any]:
            lock.check()
            report = folder.write_problems(out, _rows(split, outcomes))
            report["tokens"] = {"model": {"output": sampling.tokens}}
            report["tokens_this_run"] = {"model": {"output": sampling.new_tokens}}
            report["settings"] = {"model": setup.config.model.source, "attempts": attempts, **rests_on}
            folder.write_report(out, report)
            return report

        return multihost.broadcast(write, "writing the traces", patient=True)


@dataclasses.dataclass
class _Sampling:
    """Gives saved responses, and samples and saves the others. Only the first host has `saved`."""

    setup: Setup
    env: Environment
    policy: LanguageModel
    saved: Samples | None
    lock: Lock
    tokens: int = 0
    new_tokens: int = 0

    @property
    def chunk_size(self) -> int:
        return PROBLEMS_PER_SLOT * self.setup.slots

    def __call__(self, problems: dict[int, Problem], attempt: int) -> dict[int, Sample | Skipped]:
        """A response's draws follow from its problem's number and the attempt, and not from its chunk or host."""
        found = self.saved.get(list(problems.values()), attempt) if self.saved else []
        found = multihost.broadcast(lambda: found, "reading the saved responses")
        results: dict[int, Sample | Skipped] = {n: sample for n, sample in zip(problems, found, strict=True) if sample}
        if missing := [number for number in problems if number not in results]:
            results |= self._sample({number: problems[number] for number in missing}, attempt)
        self.tokens += sum(result.tokens for result in results.values() if isinstance(result, Sample))
        return results

    def _sample(self, problems: dict[int, Problem], attempt: int) -> dict[int, Sample | Skipped]:
        config, prompts = self.setup.config, [Prompt(problem) for problem in problems.values()]
        params, seed = settings.rl_params(config), (config.seed, STREAM, attempt)
        own = len(prompts) // multihost.count()
        with tqdm(desc="traces", total=own, unit="response", mininterval=1, leave=False, disable=None) as bar:
            groups = sample_all(self.env, self.policy, prompts, 1, params, seed, False, bar.update, list(problems))

        results: dict[int, Sample | Skipped] = {}
        new = []
        for number, group in zip(problems, groups, strict=True):
            if isinstance(group, Skipped):
                results[number] = group
                continue
            [completion], [text] = group.completions, group.responses
            results[number] = sample = Sample(text, len(completion.ids), bool(completion.truncated))
            new.append((problems[number], sample))
            self.new_tokens += sample.tokens
        if self.saved:
            self.lock.check()
            self.saved.add(new, attempt)
        return results


def _traces(
    sampling: _Sampling, scorer: Scorer, problems: Sequence[Problem], attempts: int
) -> dict[int, str | Rejected]:
    """By its number, each problem's trace or why it has none. An attempt covers all that wait, to fill the slots."""
    outcomes: dict[int, str | Rejected] = {}
    waiting = []
    for number, problem in enumerate(problems):
        if problem.judge_only:
            outcomes[number] = Rejected(problem.id, "proof: the filter cannot check its answer")
        elif problem.answer is None or not scorer.task.can_grade(problem):  # The filter would take any answer on trust.
            outcomes[number] = Rejected(problem.id, "no reference: the task has nothing to check an answer against")
        else:
            waiting.append(number)

    for attempt in range(attempts):
        numbers, waiting = waiting, []
        for start in range(0, len(numbers), sampling.chunk_size):
            chunk = {number: problems[number] for number in numbers[start : start + sampling.chunk_size]}
            results = sampling(chunk, attempt)
            reasons = _reasons(scorer, chunk, results)
            for number, problem in chunk.items():
                result = results[number]
                if isinstance(result, Skipped):  # No other attempt would do better.
                    outcomes[number] = Rejected(problem.id, f"prompt: {result.reason}")
                elif reason := reasons[number]:
                    outcomes[number] = Rejected(problem.id, reason, result.text)
                    waiting.append(number)
                else:
                    outcomes[number] = result.text
            kept = sum(isinstance(outcome, str) for outcome in outcomes.values())
            done = start + len(chunk)
            log.info("traces: attempt %d, %d of %d problems; %d kept in all", attempt + 1, done, len(numbers), kept)
    return outcomes


def _reasons(
    scorer: Scorer, problems: dict[int, Problem], results: dict[int, Sample | Skipped]
) -> dict[int, str | None]:
    """Why each sample is not kept, or None. The hosts share the work, and so also have one verdict on each."""
    samples = {number: result for number, result in sorted(results.items()) if isinstance(result, Sample)}
    whole = [number for number, sample in samples.items() if not sample.truncated]
    mine = [whole[index] for index in multihost.local_indices([1] * len(whole))]
    own = rejections(scorer, [dataclasses.replace(problems[number], trace=samples[number].text) for number in mine])
    verdicts = collections.ChainMap(*multihost.allgather(dict(zip(mine, own, strict=True)), "filtering the traces"))
    return {number: verdicts.get(number, "truncated: it reached response.max_tokens") for number in samples}


def _rows(split: Split, outcomes: dict[int, str | Rejected]) -> Iterator[Problem | Rejected]:
    for number, outcome in sorted(outcomes.items()):
        yield outcome if isinstance(outcome, Rejected) else dataclasses.replace(split.problems[number], trace=outcome)
    for row in split.skipped:
        yield Rejected(row.id, f"source: {row.reason}")


def _rests_on(setup: Setup) -> dict[str, Any]:
    """All that decides a response, besides its problem. The model's folder may move, so a digest stands for it."""
    config = setup.config
    return {
        "weights": setup.source.digest(),
        "dtype": setup.dtype.name,
        "instruction": setup.instruction,
        "system": setup.system,
        "seed": config.seed,
        "prompt.max_image_tokens": config.prompt.max_image_tokens,
        "model.max_image_tokens": config.model.max_image_tokens,
        "response.max_tokens": config.response.max_tokens,
        "rl.temperature": config.rl.temperature,
        "rl.top_k": config.rl.top_k,
        "rl.top_p": config.rl.top_p,
    }
