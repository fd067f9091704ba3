"""The paper's studies that sample from a run's weights."""

import argparse
from typing import TYPE_CHECKING, Any

from cegrpo.cli.command import Commands, Output, add_command
from cegrpo.cli.runs import add_config, given_config, working
from cegrpo.runtime.errors import UserError
from cegrpo.runtime.workdir import Workdir

if TYPE_CHECKING:
    from cegrpo.rollout.rollout import Environment
    from cegrpo.stages.setup import Setup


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

        study = _selectors(setup, workdir, env, args.stage, args.problems)
        text = studies.as_markdown([*studies.of_selectors(study)])
        name = f"studies/{args.name}-{study['stage']}"
        workdir.write_json(f"{name}.json", study)
        workdir.write_text(f"{name}.md", text + "\n")
    return study, text


def _selectors(setup: "Setup", workdir: Workdir, env: "Environment", stage: str | None, count: int) -> dict[str, Any]:
    import numpy as np

    from cegrpo.analysis import selectors
    from cegrpo.playground.oracle import first_fault
    from cegrpo.rollout.rollout import sample_all, usable
    from cegrpo.stages import opening, pipeline, settings
    from cegrpo.tasks.geometry.reward import GEOMETRY

    config, weights = setup.config, opening.load_weights(setup, workdir, stage)
    pool, env = pipeline.prepare(setup, workdir, env, ["rl"])["rl"].problems, opening.with_drafts(env, workdir)
    params, branches, seed = settings.harvest_params(config), config.rl.group_size, settings.rollout_seed(config)
    problems = [pool[index] for index in np.random.default_rng(seed).permutation(len(pool))[:count]]
    traces = selectors.resample(
        # The harvest's seeds go on with 0 and RL's with its steps, which never come to 2**31.
        lambda prompts, each, part: usable(
            sample_all(env, weights.policy, prompts, each, params, (seed, 2**31 + part))
        ),
        env.events,
        problems,
        branches,
        settings.selection_of(config, env.task),
        seed,
    )
    on_playground = (config.data.rl or config.data.sft).startswith("playground:") and not config.data.prepared
    known = on_playground and env.task is GEOMETRY
    described = {"stage": weights.stage, "step": weights.step, "problems": len(problems), "branches": branches}
    return {"format": selectors.FORMAT, **described, **selectors.summarize(traces, first_fault if known else None)}
