"""What every command that works in a run's folder opens first: the folder, the setup, the environment and weights."""

import contextlib
import dataclasses
import logging
import os
import time
import uuid
from collections.abc import Iterator
from typing import NamedTuple

from ml_collections import ConfigDict

from cegrpo.config.checks import check, check_resume
from cegrpo.config.loading import from_dict, updated, with_absolute_paths
from cegrpo.config.scoping import kept_lengths
from cegrpo.config.stored import as_begun
from cegrpo.rollout import draft_examples
from cegrpo.rollout.rollout import Environment
from cegrpo.runtime import lock, multihost, seams, tracking
from cegrpo.runtime.errors import UserError
from cegrpo.runtime.workdir import Workdir
from cegrpo.stages import inputs, progress, settings
from cegrpo.stages.setup import Setup
from cegrpo.tasks.rewards import load_reward
from cegrpo.tasks.scorer import open_scorer
from cegrpo.training.checkpoints import Checkpoints
from flaxvlm.model import LanguageModel
from flaxvlm.params import trainable

PROBE_FILE = ".hosts"
PROBE_SECONDS = 60  # A network file system may take that long to show a new file.
log = logging.getLogger(__name__)


class Weights(NamedTuple):
    """A stage's best."""

    policy: LanguageModel
    stage: str
    step: int


@contextlib.contextmanager
def open_run(
    config: ConfigDict, path: str | os.PathLike[str], read_only: bool = False, wait: bool = False
) -> Iterator[tuple[Setup, Workdir]]:
    """Takes the folder, and lays the config out on the devices. It writes nothing yet.

    With `wait`, it waits for a folder that another process holds. Compute within `setup.precision()`.
    """
    check(config, with_data=False)
    config = with_absolute_paths(config)
    workdir = Workdir(path, writes=multihost.is_main() and not read_only)
    with contextlib.ExitStack() as stack:
        if not read_only:
            stack.enter_context(seams.pinned())
        if workdir.writes:
            workdir.lock = _take(workdir, stack, wait)
        multihost.allgather(None, "taking the run's folder", patient=wait)
        multihost.assert_equal(config.to_dict(), "their configs")
        if saved := progress.read_json(workdir, "config.json"):
            config = _resumed(config, from_dict(saved), workdir)
        tracking.require(config.wandb.project if workdir.writes else "")
        setup = Setup.here(config, workdir)
        chips = f"{setup.mesh.size} x {setup.mesh.devices.flat[0].device_kind} on {setup.hosts} host(s)"
        log.info("%s in %s, mesh %s, %s attention", chips, setup.dtype, dict(setup.mesh.shape), setup.policy.kernel)
        yield setup, workdir


@contextlib.contextmanager
def open_environment(setup: Setup) -> Iterator[Environment]:
    """Loads the tower, and starts the sandbox if the task needs one."""
    config = setup.config
    reward_function, encoder = load_reward(config.reward.function), setup.encoder()
    with open_scorer(setup.task, settings.reward_weights(config), config.sandbox, reward_function) as scorer:
        yield Environment(encoder, scorer, setup.sampler_config, setup.dtype)


def with_drafts(env: Environment, workdir: Workdir) -> Environment:
    """The environment, with the examples that SFT left for drafts."""
    stored = progress.read_json(workdir, draft_examples.FILE)
    return dataclasses.replace(env, ngrams=draft_examples.ngram_table(stored, env.sampler_config.response_tokens))


def load_weights(setup: Setup, workdir: Workdir, stage: str | None = None) -> Weights:
    """A fresh copy, by default of the latest stage's."""
    stage = stage or progress.latest_stage(workdir)
    step = progress.best_step(workdir, stage)
    if not step:
        return Weights(setup.load_policy(), stage, step)
    inputs.require_same_base(setup, workdir)
    with Checkpoints(workdir.checkpoints(stage, "best"), read_only=True) as best:
        return Weights(setup.load_policy(best.restore(trainable(setup.policy))), stage, step)


def create(setup: Setup, workdir: Workdir) -> None:
    """Makes the folder this config's. Call it once the input has been found good, so that bad input leaves no trace."""
    inputs.require_same_base(setup, workdir)  # Or the run's copy of its first weights would be replaced.
    require_shared(workdir)
    workdir.create(setup.config.to_dict())
    setup.source.keep()


def require_shared(workdir: Workdir) -> None:
    """Refuses a folder that is not the same one on all hosts. Each would keep a part of every checkpoint."""
    if multihost.count() == 1:
        return
    own_word = uuid.uuid4().hex
    workdir.write_text(PROBE_FILE, own_word)
    word, deadline = multihost.allgather(own_word, "testing the run's folder")[0], time.monotonic() + PROBE_SECONDS
    while not (seen := workdir.read_text(PROBE_FILE) == word) and time.monotonic() < deadline:
        time.sleep(1)
    if not all(multihost.allgather(seen, "testing the run's folder")):
        raise UserError(f"{workdir.path} is not shared by all hosts: use a gs:// path or a shared mount")


def _resumed(config: ConfigDict, saved: ConfigDict, workdir: Workdir) -> ConfigDict:
    """The config with which a run goes on, or a ConfigError if that is not the one that it began with."""
    record, begun = inputs.Record.read(workdir), progress.begun(workdir)
    if record.from_release:
        config = as_begun(config, saved)
    if begun:
        config = updated(config, kept_lengths(config, saved))
    check_resume(saved, config, begun, record.movable(saved))
    return config


def _take(workdir: Workdir, stack: contextlib.ExitStack, wait: bool) -> lock.Lock:
    waiting = False
    while True:
        try:
            return stack.enter_context(lock.held(workdir.path))
        except lock.Locked:
            if not wait:
                raise
        if not waiting:
            log.info("Waiting for another process to finish in %s", workdir.path)
        waiting = True
        time.sleep(2)
        multihost.stop_if_asked()
