"""`cegrpo data check`."""

import argparse
import dataclasses
from collections.abc import Callable

from ml_collections import ConfigDict

from cegrpo.cli.command import Commands, Output, add_command
from cegrpo.cli.runs import add_config
from cegrpo.config.checks import check
from cegrpo.config.loading import apply_flags, load_config
from cegrpo.runtime.errors import ConfigError
from cegrpo.types import Problem, Skipped


def add(data: Commands) -> None:
    parser = add_command(data, "check", "read every row of a source, and list those that cannot be used", _check)
    parser.add_argument("source", help="[NAME:]PATH[#KEY=VALUE,...], where PATH may be hf://OWNER/NAME")
    add_config(parser, "with it, rows too long for its model are listed too")


def _check(args: argparse.Namespace) -> Output:
    over_length = None
    if args.config:
        config = apply_flags(load_config(args.config), args.config_flags)
        check(config)
        over_length = _length_check(config)
    elif args.config_flags:
        raise ConfigError(f"{args.config_flags[0]} is not a flag of this command; --config.KEY=VALUE needs --config")
    from cegrpo.data.benchmarks import BENCHMARKS, for_evaluation, name_of
    from cegrpo.stages import splits

    problems, judge_only, skipped = 0, 0, []
    for row in splits.rows(args.source):
        if isinstance(row, Skipped):
            skipped.append(row)
        elif over_length and (reason := over_length(row)):
            skipped.append(Skipped(row.id, reason))
        else:
            problems, judge_only = problems + 1, judge_only + row.judge_only

    proofs = f" ({judge_only} of them proofs, for a judge only)" if judge_only else ""
    lines = [f"{problems} problems{proofs}, {len(skipped)} skipped"]
    result = {"problems": problems, "judge_only": judge_only, "skipped": list(map(dataclasses.asdict, skipped))}
    if (benchmark := BENCHMARKS.get(name_of(args.source) or "")) and for_evaluation(args.source) == args.source:
        lines.append(
            f"The paper tests on {benchmark.paper_rows:,} rows of {benchmark.title}. {benchmark.caveat}".strip()
        )
        result |= {"paper_rows": benchmark.paper_rows, "caveat": benchmark.caveat}
    lines += [_one_line(f"{row.id}: {row.reason}") for row in skipped]
    return result, "\n".join(lines)


def _one_line(text: str) -> str:
    """A row's own line breaks and terminal codes are shown as escapes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _length_check(config: ConfigDict) -> Callable[[Problem], str | None]:
    """Says why a run with `config` would find a problem too long. It loads the model's processor, and no weights."""
    import flaxvlm
    from cegrpo.data.images import open_image
    from cegrpo.rollout.encoder import instruction_of
    from cegrpo.stages.setup import model_source
    from cegrpo.tasks.geometry.prompt import user_text
    from cegrpo.tasks.scorer import load_task

    processor = flaxvlm.load_processor(model_source(config.model.source), config.model.max_image_tokens)
    instruction = instruction_of(processor.folder, config.prompt.instruction, load_task(config.task))
    longest_row, longest_trace = max(config.train.row_lengths), config.data.max_trace_characters

    def over_length(problem: Problem) -> str | None:
        try:
            image = None if problem.image is None else open_image(problem.image)
            prompt = processor.prompt(user_text(problem.question, problem.choices, instruction), image)
        except ValueError as error:
            return str(error)
        if len(prompt.image_at) > config.model.max_image_tokens:
            return f"its image is too thin to fit model.max_image_tokens={config.model.max_image_tokens}"
        if len(prompt.ids) > config.prompt.max_tokens:
            return f"its prompt has {len(prompt.ids)} tokens, over prompt.max_tokens={config.prompt.max_tokens}"
        if not problem.trace:
            return None
        if longest_trace and len(problem.trace) > longest_trace:
            return f"its trace has {len(problem.trace)} characters, over data.max_trace_characters={longest_trace}"
        if (tokens := len(prompt.ids) + len(processor.tokenizer.encode_response(problem.trace))) > longest_row:
            return f"its prompt and trace have {tokens} tokens, and train.row_lengths ends at {longest_row}"
        return None

    return over_length
