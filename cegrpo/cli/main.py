"""The `cegrpo` command. JAX is imported only once the flags have been found good."""

import argparse
import dataclasses
import json
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from cegrpo.allocator import keep_freed_memory
from cegrpo.config.checks import check
from cegrpo.config.loading import ConfigError, apply_flags, from_dict, load_config, presets
from cegrpo.reward.sandbox import SandboxError
from cegrpo.run_folder import RunFolder

STAGE_COMMANDS = {
    "run": "evaluate, SFT, evaluate, harvest, RL, evaluate; run again, it resumes",
    "sft": "fine-tune on traces",
    "harvest": "cut the SFT policy's responses into prefixes",
    "rl": "train with CE-GRPO, or with GRPO if rl.prefix_share=0",
    "eval": "test a stage's best weights",
    "export": "write a stage's best weights as a Hugging Face folder",
}
Output = tuple[Any, str]  # For --json, and for people.


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args, flags = parser.parse_known_args(argv)
    if flags and args.command not in STAGE_COMMANDS:
        parser.error(f"unrecognized arguments: {' '.join(flags)}")
    keep_freed_memory()
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would warn that PyTorch is missing.
    logging.basicConfig(format="%(message)s")
    logging.getLogger("cegrpo").setLevel(logging.INFO)
    try:
        data, text = args.handler(args, flags)
    except (ValueError, OSError, FloatingPointError, SandboxError) as error:
        if args.traceback:
            raise
        print(f"cegrpo: {error}", file=sys.stderr)
        return 1
    except RuntimeError as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            error.add_note("Out of device memory: lower sampler.slots or train.tokens_per_device, or use more chips.")
        raise
    except KeyboardInterrupt:
        print("cegrpo: interrupted", file=sys.stderr)
        return 130
    print(json.dumps(data) if args.json else text)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("cegrpo", description="CE-GRPO for vision-language models.", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, handler: Any, parent: Any = commands) -> argparse.ArgumentParser:
        sub = parent.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
        sub.add_argument("--traceback", action="store_true", help="show where an error came from")
        sub.set_defaults(handler=handler)
        return sub

    for name, summary in STAGE_COMMANDS.items():
        sub = command(name, summary, _stage)
        sub.epilog = "Set any key with --config.KEY=VALUE, such as --config.rl.steps=100."
        sub.add_argument("--config", help=f"a Python file or one of {', '.join(presets())}; by default the run's own")
        sub.add_argument("--workdir", type=Path, required=True, help="the run's folder")
        if name in ("eval", "export"):
            sub.add_argument("--stage", choices=("base", "sft", "rl"), help="by default the latest")
        if name == "export":
            sub.add_argument("--out", type=Path, help="a new folder; by default WORKDIR/export")

    command("report", "write a run's table and plot", _report).add_argument("--workdir", type=Path, required=True)

    sub = command("generate", "give one greedy response", _generate)
    sub.add_argument("--model", required=True, help="a folder, a hub id, or playground")
    sub.add_argument("--image", type=Path)
    sub.add_argument("--question", required=True)
    sub.add_argument("--plain", action="store_true", help="leave out the Code-CoT instruction")
    sub.add_argument("--max_new_tokens", type=int, default=2048)

    data = commands.add_parser("data", help="work with data").add_subparsers(required=True)
    command("check", "read every row of a source", _check_data, data).add_argument("source", help="PATH or NAME:PATH")
    return parser


def _config(args: argparse.Namespace, flags: list[str]) -> ConfigDict:
    saved = RunFolder(args.workdir).read_json("config.json")
    if not args.config and not saved:
        raise ConfigError(f"{args.workdir} holds no run yet, so pass --config: a file or one of {', '.join(presets())}")
    config = apply_flags(load_config(args.config) if args.config else from_dict(saved), flags)
    check(config)
    return config


def _stage(args: argparse.Namespace, flags: list[str]) -> Output:
    config = _config(args, flags)
    from cegrpo.pipeline import Run

    with Run(config, args.workdir) as run:
        if args.command == "export":
            out = (args.out or run.folder.path / "export").expanduser()
            run.export(out, args.stage)
            return {"folder": str(out)}, f"Exported to {out}"
        if args.command == "eval":
            run.evaluate(args.stage)
        else:
            {"run": run.all, "sft": run.sft, "harvest": run.harvest, "rl": run.rl}[args.command]()
    return _report(args, [])


def _report(args: argparse.Namespace, flags: list[str]) -> Output:
    from cegrpo.report import results

    folder = RunFolder(args.workdir)
    table = results.write(folder)
    return folder.summary(), f"{table}\n\nThe plot is {folder.path / 'results.png'}"


def _generate(args: argparse.Namespace, flags: list[str]) -> Output:
    if args.max_new_tokens < 1:
        raise ValueError(f"--max_new_tokens must be above 0, not {args.max_new_tokens}")
    from cegrpo.generation import generate

    result = generate(args.model, args.question, args.image, args.plain, args.max_new_tokens)
    return result, result["text"]


def _check_data(args: argparse.Namespace, flags: list[str]) -> Output:
    from cegrpo.splits import read

    split = read(args.source)
    lines = [f"{len(split.problems)} problems, {len(split.skipped)} skipped"]
    lines += [f"{row.id}: {row.reason}" for row in split.skipped]
    return {"problems": len(split.problems), "skipped": list(map(dataclasses.asdict, split.skipped))}, "\n".join(lines)
