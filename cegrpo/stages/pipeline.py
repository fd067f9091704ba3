"""The order of the stages. Each resumes, and does nothing if it is done. All hosts make the same calls."""

import dataclasses
import logging
from collections.abc import Sequence

from cegrpo.config.checks import check_used
from cegrpo.config.loading import from_dict
from cegrpo.rollout.rollout import Environment
from cegrpo.runtime import multihost
from cegrpo.runtime.errors import DataError
from cegrpo.runtime.workdir import Workdir
from cegrpo.stages import harvest, opening, own_code, progress, rl, settings, sft, splits, testing
from cegrpo.stages.setup import Setup
from cegrpo.stages.splits import Split
from cegrpo.types import Skipped

TRIED_PROBLEMS = 16  # Of each split, before anything is written.
log = logging.getLogger(__name__)


def run(setup: Setup, workdir: Workdir, env: Environment, until: str = "rl") -> None:
    """Every stage as far as `until`, with a test of the weights before and after each training."""
    config = setup.config
    to_train = [stage for stage in ("sft", "rl") if progress.pending(config, workdir, stage)]
    if not to_train and progress.begun(workdir):
        log.info("Nothing is left to train in %s. To train afresh, use a new --workdir", workdir.path)
    if "rl" in to_train:
        check_choices(setup, workdir)
    data = prepare(setup, workdir, env, ["test", "validation", *to_train])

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
    if stage == "sft" and progress.pending(config, workdir, "sft"):
        sft.run(setup, workdir, env, prepare(setup, workdir, env, ["sft", "validation"]))
    if stage == "harvest" and not progress.has_pool(workdir):
        progress.stage_before_rl(config, workdir)
        check_choices(setup, workdir)
        harvest.run(setup, workdir, env, prepare(setup, workdir, env, ["rl"]))
    if stage == "rl" and progress.pending(config, workdir, "rl"):
        rl.require_earlier_stages(config, workdir)
        check_choices(setup, workdir)
        rl.run(setup, workdir, env, prepare(setup, workdir, env, ["rl", "validation"]))


def run_test(setup: Setup, workdir: Workdir, env: Environment, stage: str | None = None) -> None:
    """Just the test of a stage's best weights, by default the latest stage's."""
    stage = stage or progress.latest_stage(workdir)
    if testing.missing(setup.config, workdir, stage):
        testing.run(setup, workdir, env, prepare(setup, workdir, env, ["test"]), stage)


def check_choices(setup: Setup, workdir: Workdir) -> None:
    """Tries the code that RL will need, and refuses settings that it would ignore, before hours go into SFT."""
    config, saved = setup.config, progress.read_json(workdir, "config.json")
    begun = from_dict(saved) if saved and progress.begun(workdir) else None
    check_used(config, settings.method_of(config), begun)
    own_code.try_out(config, setup.task)
    if config.rl.loss in ("gspo", "cispo") and config.rl.updates_per_batch == 1:
        log.warning("rl.loss=%s has the gradient of clip until rl.updates_per_batch is 2 or more", config.rl.loss)


def prepare(setup: Setup, workdir: Workdir, env: Environment, names: Sequence[str]) -> dict[str, Split]:
    """Reads and tries the named splits, and only then writes to the folder, so that bad input leaves no trace."""
    config, data = setup.config, {}
    if "sft" in names or "rl" in names:
        settings.optimizer_of(config)
    for name in names:
        if name == "validation" and not config.data.validation:
            continue
        skipped_before = _skipped_by_sft(workdir) if name == "sft" else None
        data[name] = splits.load(config.data, name, env.scorer, skipped_before)
        multihost.assert_equal(len(data[name].problems), f"the number of usable problems in data.{name}")
        _try_first_problems(setup, env, name, data[name])
    opening.create(setup, workdir)
    own_code.note(config, workdir)
    for name, split in data.items():
        if split.skipped:
            workdir.write_json(f"skipped/{name}.json", [dataclasses.asdict(row) for row in split.skipped])
    return data


def _skipped_by_sft(workdir: Workdir) -> list[Skipped] | None:
    """The rows that SFT left out, once it has begun."""
    if not progress.last_saved(workdir, "sft", "latest"):
        return None
    return [Skipped(**row) for row in progress.read_json(workdir, "skipped/sft.json")]


def _try_first_problems(setup: Setup, env: Environment, name: str, split: Split) -> None:
    first = list(split.problems[:TRIED_PROBLEMS])
    unusable = [trunk for trunk in env.encoder.encode(first) if isinstance(trunk, Skipped)]
    if len(unusable) == len(first):
        raise DataError(f"None of the first problems of data.{name} can be used: {unusable[0].reason}")
    if name == "sft" and not sft.examples_of(env.encoder, first, max(setup.config.train.row_lengths)):
        raise DataError("None of the first traces of data.sft fits the longest of train.row_lengths")
