"""The paper's studies that sample from a run's weights."""

import argparse
from typing import TYPE_CHECKING, Any

from cegrpo.cli.command import Commands, Output, add_command
from cegrpo.cli.stages import add_config, given_config, on_all_hosts

if TYPE_CHECKING:
    from cegrpo.pipeline import Run


def add(commands: Commands) -> None:
    parser = add_command(commands, "study", "measure how often each selector's forks change the outcome", _study)
    parser.add_argument("name", choices=["selectors"], help="the study")
    add_config(parser, "by default the run's own")
    parser.add_argument("--workdir", required=True, help="the run's folder, local or gs://")
    parser.add_argument("--stage", choices=("base", "sft", "rl"), help="by default the latest")
    parser.add_argument("--problems", type=int, default=200, help="of the RL pool, each of which gives one trace")


def _study(args: argparse.Namespace) -> Output:
    if args.problems < 1:
        raise ValueError(f"--problems must be 1 or more, not {args.problems}")
    config = given_config(args)
    with on_all_hosts(config):
        from cegrpo.pipeline import Run
        from cegrpo.studies import tables

        with Run(config, args.workdir) as run:
            study = _selectors(run, args.stage, args.problems)
            text = tables.as_markdown([*tables.of_selectors(study)])
            name = f"studies/{args.name}-{study['stage']}"
            run.folder.write_json(f"{name}.json", study)
            run.folder.write_text(f"{name}.md", text + "\n")
    return study, text


def _selectors(run: "Run", stage: str | None, count: int) -> dict[str, Any]:
    import numpy as np

    from cegrpo.playground.oracle import first_fault
    from cegrpo.studies import forks
    from cegrpo.training.harvest import harvest_decoding, rollout_seed, selection

    config, model, pool = run.config, run.responder(stage), run.problems("rl")
    rollouts, decoding, branches = model.rollouts, harvest_decoding(config), config.rl.group_size
    seed = rollout_seed(config)
    problems = [pool[index] for index in np.random.default_rng(seed).permutation(len(pool))[:count]]
    traces = forks.resample(
        # The harvest's seeds go on with 0 and RL's with its steps, which never come to 2**31.
        lambda starts, each, part: rollouts.survey(model.policy, starts, each, decoding, (seed, 2**31 + part)),
        lambda ids: rollouts.task.spans(rollouts.tokenizer.pieces(ids)),
        problems,
        branches,
        selection(config, rollouts.task.kinds),
        seed,
    )
    known = (config.data.rl or config.data.sft).startswith("playground:") and not (config.task or config.data.prepared)
    settings = {"stage": model.stage, "step": model.step, "problems": len(problems), "branches": branches}
    return {"format": forks.FORMAT, **settings, **forks.summarize(traces, first_fault if known else None)}
