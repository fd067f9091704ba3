"""The order of the stages. Each resumes, and does nothing if it is done. All hosts make the same calls."""

import logging

from cegrpo.config.checks import check_used
from cegrpo.config.loading import from_dict
from cegrpo.rollout.rollout import Environment
from cegrpo.runtime.workdir import Workdir
from cegrpo.stages import (
    harvest,
    inputs,
    own_code,
    progress,
    rl,
    settings,
    sft,
    testing,
)
from cegrpo.stages.preparation import prepare
from cegrpo.stages.setup import Setup

log = logging.getLogger(__name__)


def run(setup: Setup, workdir: Workdir, env: Environment, until: str = "rl") -> None:
    """Every stage as far as `until`, with a test of the weights before and after each training."""
    config = setup.config
    to_train = [stage for stage in ("sft", "rl") if progress.pending(config, workdir, stage)]
    if not to_train and progress.begun(workdir):
        log.info("Nothing is left to train in %s. To train afresh, use a new --workdir", workdir.path)
    if "rl" in to_train:
        check_choices(setup, workdir)
    data = prepare(setup, workdir, env, ["test", "validation", *to_train], training=True)

    testing.renew(setup, workdir, env, data)
    testing.run(setup, workdir, env, data, "base")
    if "sft" in to_train:
        sft.run(setup, workdir, env, data)
    if config.sft.steps != 0:
        testing.run(setup, workdir, env, data, "sft")
    if until == "sft" or config.rl.steps == 0:
        return
    if "rl" in to_train and settings.method_of(config).uses_pool and not progress.has_pool(workdir):
        harvest.run(setup, workdir, env, data)
    if until == "harvest":
        return
    if "rl" in to_train:
        rl.run(setup, workdir, env, data)
    testing.run(setup, workdir, env, data, "rl")


def run_stage(setup: Setup, workdir: Workdir, env: Environment, stage: str) -> None:
    """Just `sft`, `harvest` or `rl`."""
    config = setup.config

    def is_done() -> bool:
        return progress.has_pool(workdir) if stage == "harvest" else not progress.pending(config, workdir, stage)

    if is_done():
        prepare(setup, workdir, env, [], training=True)  # Refuses changed inputs. Accepted RL rows discard the pool.
        if is_done():
            return
    if stage == "sft":
        sft.run(setup, workdir, env, prepare(setup, workdir, env, ["sft", "validation"], training=True))
    elif stage == "harvest":
        progress.stage_before_rl(config, workdir)
        check_choices(setup, workdir)
        harvest.run(setup, workdir, env, prepare(setup, workdir, env, ["rl"], training=True))
    else:
        rl.require_earlier_stages(config, workdir)
        check_choices(setup, workdir)
        data = prepare(setup, workdir, env, ["rl", "validation"], training=True)
        if settings.method_of(config).uses_pool and not progress.has_pool(workdir):  # It was of other rows.
            harvest.run(setup, workdir, env, data)
        rl.run(setup, workdir, env, data)


def run_test(setup: Setup, workdir: Workdir, env: Environment, stage: str | None = None) -> None:
    """Just the test of a stage's best weights, by default the latest stage's."""
    stage = stage or progress.latest_stage(workdir)
    progress.best_step(workdir, stage)  # Refuses a stage with no weights.
    inputs.require_same_base(setup, workdir)
    data = prepare(setup, workdir, env, ["test"])
    testing.renew(setup, workdir, env, data)
    testing.run(setup, workdir, env, data, stage)


def check_choices(setup: Setup, workdir: Workdir) -> None:
    """Tries the code that RL will need, and refuses settings that it would ignore, before hours go into SFT."""
    config, saved = setup.config, progress.read_json(workdir, "config.json")
    begun = from_dict(saved) if saved and progress.begun(workdir) else None
    check_used(config, settings.method_of(config), begun)
    own_code.try_out(config, setup.task)
    if config.rl.loss in ("gspo", "cispo") and config.rl.updates_per_batch == 1:
        log.warning("rl.loss=%s has the gradient of clip until rl.updates_per_batch is 2 or more", config.rl.loss)
