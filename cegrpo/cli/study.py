"""The paper's studies that sample from a run's weights."""

import argparse

from cegrpo.cli.command import Commands, Output, add_command
from cegrpo.cli.runs import add_config, given_config, working
from cegrpo.runtime.errors import UserError


def add(commands: Commands) -> None:
    parser = add_command(commands, "study", "measure how often each selector's forks change the outcome", _study)
    parser.add_argument("name", choices=["selectors"], help="the study")
    add_config(parser, "by default the run's own")
    parser.add_argument("--workdir", required=True, help="the run's folder, local or gs://")
    parser.add_argument("--stage", choices=("base", "sft", "rl"), help="by default the latest")
    parser.add_argument("--problems", type=int, default=200, help="of the RL pool, each of which gives one trace")


def _study(args: argparse.Namespace) -> Output:
    if args.problems < 1:
        raise UserError(f"--problems must be 1 or more, not {args.problems}")
    with working(given_config(args), args.workdir) as (setup, workdir, env):
        from cegrpo.report import studies
        from cegrpo.stages import selector_study

        study = selector_study.run(setup, workdir, env, args.stage, args.problems)
        return study, studies.save_selectors(workdir, study)
