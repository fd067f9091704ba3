"""From an empty folder to a trained model, with no teacher. Each part resumes, and all hosts make the same calls."""

import logging
from collections.abc import Callable

from cegrpo.data import mixtures
from cegrpo.data.prepared import Prepared
from cegrpo.evaluation.benchmarks import BenchmarkOptions
from cegrpo.evaluation.store import EvaluationStore
from cegrpo.rollout.rollout import Environment
from cegrpo.runtime import multihost
from cegrpo.runtime.errors import UserError
from cegrpo.runtime.workdir import Workdir
from cegrpo.stages import benchmarks, opening, own_traces, pipeline, progress
from cegrpo.stages.preparation import prepare
from cegrpo.stages.setup import Setup
from cegrpo.stages.splits import Split
from cegrpo.synthesis import folder
from cegrpo.tools import open_data, open_plan

Grade = Callable[[EvaluationStore], object]  # Grades an evaluation's responses, and writes its report.
log = logging.getLogger(__name__)


def run(setup: Setup, workdir: Workdir, grade: Grade) -> None:
    """All but the report. The config is one that `open_data.configured` gave."""
    config = setup.config
    opening.require_shared(workdir)
    pipeline.check_choices(setup, workdir)
    made = multihost.broadcast(lambda: open_data.made(config), "looking for prepared data")
    if "sft" in made and "sft" not in progress.begun(workdir):  # From then on, the run holds to its model itself.
        _require_own_traces(setup, workdir)
    if not made:
        log.info("%s", multihost.broadcast(lambda: open_plan.for_these_devices(setup), "planning", patient=True))
    multihost.broadcast(lambda: open_data.prepare_problems(config), "preparing the data", patient=True)

    with opening.open_environment(setup) as env:
        if "sft" not in made:
            # Whatever would stop the later stages should do so before hours go into the traces.
            prepare(setup, workdir, env, ["test", "validation", "rl"], training=True)
            untraced, traces = open_data.place(config, "untraced"), workdir.path / "traces"
            problems = Split(Prepared.open(untraced).rows(), [])
            own_traces.run(setup, env, mixtures.SCHEME + untraced, problems, traces, config.open.attempts)
            multihost.broadcast(
                lambda: open_data.prepare_traces(config, traces, env.scorer), "preparing the traces", patient=True
            )

        pipeline.run(setup, workdir, env)

        stages = ["base", "sft"] if config.rl.steps == 0 else ["base", "sft", "rl"]
        for stage in stages if config.open.benchmarks else ():
            _benchmark(setup, workdir, env, stage, grade)


def _require_own_traces(setup: Setup, workdir: Workdir) -> None:
    writer = progress.read_json(workdir, f"traces/{folder.REPORT}").get("settings", {}).get("weights")
    if writer not in (None, setup.source.digest()):
        raise UserError(
            f"Another model wrote the traces in {workdir.path}: delete traces/ and data/sft/, or use a new --workdir"
        )


def _benchmark(setup: Setup, workdir: Workdir, env: Environment, stage: str, grade: Grade) -> None:
    """The label has the step, since a run that is made longer gets new weights."""
    label = stage if stage == "base" else f"{stage}-{progress.best_step(workdir, stage)}"
    store = benchmarks.run(setup, workdir, env, setup.config.open.benchmarks, BenchmarkOptions(), stage, label)
    if workdir.writes:
        grade(store)
    multihost.allgather(None, "grading the benchmarks", patient=True)
