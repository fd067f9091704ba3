"""The commands that work in a run's folder."""

import argparse
import contextlib
import logging
from collections.abc import Iterator

from ml_collections import ConfigDict

from cegrpo import hosts, startup
from cegrpo.cli import benchmarks
from cegrpo.cli.command import Commands, Output, add_command
from cegrpo.config.checks import check
from cegrpo.config.loading import ConfigError, apply_flags, from_dict, load_config, presets
from cegrpo.reward.sandbox import Sandbox
from cegrpo.run_folder import RunFolder

STAGES = {
    "run": "evaluate, SFT, evaluate, harvest, RL, evaluate; run again, it resumes",
    "sft": "fine-tune on traces",
    "harvest": "cut the SFT policy's responses into prefixes",
    "rl": "train with CE-GRPO, with GRPO if rl.prefix_share=0, or with another rl.method",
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
            parser.add_argument("--out", help="a new folder; by default WORKDIR/export")
    summary = "write the table, plot and HTML page of a run, or the page of a sweep"
    add_command(commands, "report", summary, _report).add_argument("--workdir", required=True)


def add_config(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    """Lets a command take `--config` and `--config.KEY=VALUE`. With no `default` to describe, it needs the first."""
    parser.epilog = "Set any key with --config.KEY=VALUE, such as --config.rl.steps=100."
    summary = "; ".join(filter(None, [f"a Python file or one of {', '.join(presets())}", default]))
    parser.add_argument("--config", required=not default, help=summary)
    parser.set_defaults(config_flags=[])


def given_config(args: argparse.Namespace, with_data: bool = True) -> ConfigDict:
    """The config that the flags name, or else the run's own."""
    saved = None if args.config else RunFolder(args.workdir).read_json("config.json")
    if not args.config and not saved:
        raise ConfigError(f"{args.workdir} holds no run yet, so pass --config: a file or one of {', '.join(presets())}")
    config = apply_flags(from_dict(saved) if saved else load_config(args.config), args.config_flags)
    check(config, with_data)
    return config


@contextlib.contextmanager
def on_all_hosts(config: ConfigDict) -> Iterator[None]:
    """Joins the other hosts, and leaves with them. In between, SIGTERM stops all of them in good order."""
    startup.join_hosts(config.hosts.timeout_seconds)
    if not hosts.leads():
        logging.getLogger("cegrpo").setLevel(logging.WARNING)
    with hosts.stoppable():
        yield
        hosts.gather(None, "the end", patient=True)


def _stage(args: argparse.Namespace) -> Output:
    if args.command == "eval":
        benchmarks.check_flags(args)
    on_benchmarks = args.command == "eval" and bool(args.benchmark)
    config = given_config(args, with_data=args.command != "export" and not on_benchmarks)
    with on_all_hosts(config):
        from cegrpo.pipeline import Run

        with Run(config, args.workdir, read_only=args.command == "export") as run:
            if args.command == "export":
                out = args.out or run.folder.path / "export"
                run.export(out, args.stage)
                return {"folder": str(out)}, f"Exported to {out}"
            if on_benchmarks:
                return benchmarks.evaluate(args, run)
            if args.command == "eval":
                run.evaluate(args.stage)
            else:
                {"run": run.all, "sft": run.sft, "harvest": run.harvest, "rl": run.rl}[args.command]()
            return _report(args, run.open_sandbox) if hosts.leads() else (None, "")


def _report(args: argparse.Namespace, sandbox: Sandbox | None = None) -> Output:
    from cegrpo.report import results

    return results.report(RunFolder(args.workdir), sandbox)
