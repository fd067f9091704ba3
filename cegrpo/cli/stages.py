"""The commands that work in a run's folder."""

import argparse
from pathlib import Path

from ml_collections import ConfigDict

from cegrpo.cli import benchmarks
from cegrpo.cli.command import Commands, Output, add_command
from cegrpo.config.checks import check
from cegrpo.config.loading import ConfigError, apply_flags, from_dict, load_config, presets
from cegrpo.run_folder import RunFolder

STAGES = {
    "run": "evaluate, SFT, evaluate, harvest, RL, evaluate; run again, it resumes",
    "sft": "fine-tune on traces",
    "harvest": "cut the SFT policy's responses into prefixes",
    "rl": "train with CE-GRPO, or with GRPO if rl.prefix_share=0",
    "eval": "test a stage's best weights",
    "export": "write a stage's best weights as a Hugging Face folder",
}


def add(commands: Commands) -> None:
    for name, summary in STAGES.items():
        parser = add_command(commands, name, summary, _stage)
        add_config(parser, "by default the run's own")
        parser.add_argument("--workdir", required=True, help="the run's folder, local or gs://")
        if name in ("eval", "export"):
            parser.add_argument("--stage", choices=("base", "sft", "rl"), help="by default the latest")
        if name == "eval":
            benchmarks.add_eval_flags(parser)
        if name == "export":
            parser.add_argument("--out", type=Path, help="a new folder; by default WORKDIR/export")
    add_command(commands, "report", "write a run's table and plot", _report).add_argument("--workdir", required=True)


def add_config(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    """Lets a command take `--config` and `--config.KEY=VALUE`. With no `default` to describe, it needs the first."""
    parser.epilog = "Set any key with --config.KEY=VALUE, such as --config.rl.steps=100."
    summary = "; ".join(filter(None, [f"a Python file or one of {', '.join(presets())}", default]))
    parser.add_argument("--config", required=not default, help=summary)
    parser.set_defaults(config_flags=[])


def _config(args: argparse.Namespace) -> ConfigDict:
    saved = RunFolder(Path(args.workdir)).read_json("config.json")
    if not args.config and not saved:
        raise ConfigError(f"{args.workdir} holds no run yet, so pass --config: a file or one of {', '.join(presets())}")
    config = apply_flags(load_config(args.config) if args.config else from_dict(saved), args.config_flags)
    check(config)
    return config


def _stage(args: argparse.Namespace) -> Output:
    config = _config(args)
    from cegrpo.pipeline import Run

    with Run(config, Path(args.workdir)) as run:
        if args.command == "export":
            out = (args.out or run.folder.path / "export").expanduser()
            run.export(out, args.stage)
            return {"folder": str(out)}, f"Exported to {out}"
        if args.command == "eval" and args.benchmark:
            return benchmarks.evaluate(args, run)
        if args.command == "eval":
            run.evaluate(args.stage)
        else:
            {"run": run.all, "sft": run.sft, "harvest": run.harvest, "rl": run.rl}[args.command]()
    return _report(args)


def _report(args: argparse.Namespace) -> Output:
    from cegrpo.report import results

    folder = RunFolder(Path(args.workdir))
    table = results.write(folder)
    return folder.summary(), f"{table}\n\nThe plot is {folder.path / 'results.png'}"
