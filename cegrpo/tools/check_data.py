"""Reads every row of a source, and finds those that cannot be used."""

import dataclasses
import functools

from ml_collections import ConfigDict

from cegrpo.data.benchmarks import BENCHMARKS, Benchmark, for_evaluation, name_of
from cegrpo.runtime.errors import DataError
from cegrpo.stages import splits
from cegrpo.tasks.scorer import load_task
from cegrpo.types import Problem, Skipped


@dataclasses.dataclass(frozen=True)
class Findings:
    """`judge_only` counts the proofs among `problems`. `benchmark` is set if the source is one's test rows."""

    problems: int
    judge_only: int
    skipped: list[Skipped]
    benchmark: Benchmark | None


def check_source(source: str, config: ConfigDict | None = None) -> Findings:
    """With `config`, rows too long for its run are skipped too. That loads the model's processor, and no weights."""
    lengths = None if config is None else _LengthCheck(config)
    problems, judge_only, skipped = 0, 0, []
    for row in splits.rows(source):
        if isinstance(row, Skipped):
            skipped.append(row)
        elif lengths and (reason := lengths.fault(row)):
            skipped.append(Skipped(row.id, reason))
        else:
            problems += 1
            if row.judge_only:
                judge_only += 1
    name = name_of(source)
    benchmark = BENCHMARKS[name] if name and for_evaluation(source) == source else None
    return Findings(problems, judge_only, skipped, benchmark)


class _LengthCheck:
    """Only this needs JAX, which takes seconds to import."""

    def __init__(self, config: ConfigDict) -> None:
        import flaxvlm
        from cegrpo.rollout.encoder import encode_prompt, instruction_of
        from cegrpo.stages.setup import model_source

        processor = flaxvlm.load_processor(model_source(config.model.source), config.model.max_image_tokens)
        self._tokenizer = processor.tokenizer
        self._encode_prompt = functools.partial(
            encode_prompt,
            processor,
            instruction=instruction_of(processor.folder, config.prompt.instruction, load_task(config.task)),
            max_tokens=config.prompt.max_tokens,
            max_image_tokens=config.model.max_image_tokens,
        )
        self._longest_row = max(config.train.row_lengths)
        self._longest_trace = config.data.max_trace_characters

    def fault(self, problem: Problem) -> str | None:
        try:
            prompt = self._encode_prompt(problem)
        except DataError as error:
            return str(error)
        if not problem.trace:
            return None
        characters = len(problem.trace)
        if self._longest_trace and characters > self._longest_trace:
            return f"its trace has {characters} characters, over data.max_trace_characters={self._longest_trace}"
        tokens = len(prompt.ids) + len(self._tokenizer.encode_response(problem.trace))
        if tokens > self._longest_row:
            return f"its prompt and trace have {tokens} tokens, and train.row_lengths ends at {self._longest_row}"
        return None
