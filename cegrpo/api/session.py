"""What a Python process holds between calls, and what the command line would otherwise do around one.

No call leaves a folder locked. At most one run stays open, read-only, with its sandbox and one stage's weights. It
belongs to the process because a notebook keeps old objects alive, in `Out` and in its last traceback.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import gc
import logging
import os
import re
import signal
import threading
import traceback
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from etils import epath
from ml_collections import ConfigDict

from cegrpo.api import origins
from cegrpo.api.origins import Origin
from cegrpo.config.keys import KEYS
from cegrpo.config.loading import flatten
from cegrpo.runtime import multihost, seams, startup
from cegrpo.runtime.errors import UserError
from cegrpo.runtime.workdir import Workdir
from cegrpo.tasks.sandbox import Sandbox

if TYPE_CHECKING:
    from cegrpo.rollout.rollout import Environment
    from cegrpo.stages.setup import Setup
    from flaxvlm.model import LanguageModel

    Opened = tuple[Setup, Workdir, Environment]

# Errors are worded for the command line. These put their advice in Python.
_ADVICE = {
    r"`cegrpo (sft|harvest|rl)`": r"`experiment.\1()`",
    r"pass --config\.([\w.]+)=(\S+)": r'set experiment.config.\1 = "\2"',
    r"--workdir\b": "workdir",
}
log = logging.getLogger(__name__)


@dataclasses.dataclass
class _Held:
    """The read-only run that stays open, for the owner and the config in `key`, until `stack` is closed."""

    key: object = None
    opened: Opened | None = None
    stack: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)
    weights: tuple[LanguageModel, Origin] | None = None
    failure: BaseException | None = None


_held = _Held()


def set_up() -> None:
    """The settings of the `cegrpo` command, wherever the user has made none. JAX may have been imported before."""
    startup.keep_freed_memory()
    startup.set_environment()
    logging.basicConfig(format="%(message)s")
    if not (ours := logging.getLogger("cegrpo")).level:
        ours.setLevel(logging.INFO)
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
        jax.config.update("jax_compilation_cache_max_size", int(os.environ.get("JAX_COMPILATION_CACHE_MAX_SIZE", -1)))


@contextlib.contextmanager
def working(config: ConfigDict, path: epath.Path) -> Iterator[Opened]:
    """A run that has the devices to itself, and is closed afterwards."""
    from cegrpo.stages.opening import open_environment

    with (
        explained(),
        alone(config, path) as (setup, workdir),
        setup.precision(),
        open_environment(setup) as env,
        _interruptible(),
    ):
        yield setup, workdir, env


def alone(
    config: ConfigDict, path: epath.Path, read_only: bool = False
) -> contextlib.AbstractContextManager[tuple[Setup, Workdir]]:
    """`open_run`, once whatever an earlier call left open has been closed."""
    import jax

    from cegrpo.stages.opening import open_run

    startup.refuse_cpu_fallback()
    if jax.process_count() > 1:
        raise UserError("An Experiment works on one host: on a pod, use the `cegrpo` command")
    release()
    return open_run(config, path, read_only=read_only)


@contextlib.contextmanager
def reading(config: ConfigDict, path: epath.Path, owner: object) -> Iterator[Opened]:
    """A read-only run, which stays open for `owner`'s next call with the same config and the same code."""
    from cegrpo.stages.opening import open_environment, with_drafts

    with explained():
        code = [seams.digest(name) for key, name in flatten(config).items() if KEYS[key].bound.names_code]
        key = (owner, config.to_dict(), code)
        if _held.opened is None or _held.key != key:
            setup, workdir = _held.stack.enter_context(alone(config, path, read_only=True))
            env = with_drafts(_held.stack.enter_context(open_environment(setup)), workdir)
            _held.opened, _held.key = (setup, workdir, env), key
        with _held.opened[0].precision():
            yield _held.opened


def weights(setup: Setup, workdir: Workdir, stage: str) -> tuple[LanguageModel, Origin]:
    """Of the run that `reading` gave. They are read only if they are not the ones last used."""
    from cegrpo.stages import opening

    origin = origins.of_stage(setup.config, workdir, stage)
    if _held.weights is None or _held.weights[1] != origin:
        drop_weights()
        _held.weights = opening.load_weights(setup, workdir, stage).policy, origin
    return _held.weights


@contextlib.contextmanager
def sandbox(settings: Mapping[str, Any] | None) -> Iterator[Sandbox | None]:
    """The open run's if it has these settings, and otherwise one for the moment. With no settings, none."""
    if settings is None:
        yield None
        return
    if _held.opened is not None:
        setup, _, env = _held.opened
        if env.scorer.sandbox and setup.config.sandbox.to_dict() == settings:
            yield env.scorer.sandbox
            return
    with Sandbox(**{**settings, "workers": 1}) as started:
        yield started


@atexit.register
def release() -> None:
    """Ends the open run's sandbox, and frees its weights."""
    _held.opened = _held.key = None
    _held.stack.close()
    drop_weights()


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Rewords an error's advice, and notes the error, whose frames may hold weights."""
    try:
        yield
    except BaseException as error:
        _held.failure = error
        for pattern, advice in _ADVICE.items() if isinstance(error, UserError) else ():
            error.args = tuple(re.sub(pattern, advice, part) if isinstance(part, str) else part for part in error.args)
        if "RESOURCE_EXHAUSTED" in str(error):
            error.add_note("Out of device memory: lower config.sampler.pages or config.train.tokens_per_device.")
        raise


def drop_weights() -> None:
    """Those in a failed call's frames too. They were left until now so that a debugger could see them."""
    error, _held.failure, _held.weights = _held.failure, None, None
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
    gc.collect()


def uninterrupted() -> contextlib.AbstractContextManager[None]:
    """Holds a first interrupt back until the end, for work that consumes weights of which there is no other copy."""
    warning = "Stopping after this update. Interrupt again to stop at once, which may lose the updated weights"
    return _deferring(warning, "stopped after the update")


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Makes a first interrupt stop the run as SIGTERM does, with its last whole step saved."""
    warning = "Stopping once the last whole step is saved. Interrupt again to stop at once"
    stoppable = multihost.stoppable() if _gets_interrupts() else contextlib.nullcontext()
    with stoppable, _deferring(warning, "stopped: make the same call again to resume", terminate=True):
        yield


@contextlib.contextmanager
def _deferring(warning: str, ending: str, terminate: bool = False) -> Iterator[None]:
    """Raises a first interrupt only at the end, and a second at once."""
    if not _gets_interrupts():
        yield
        return
    asked = False

    def ask(*_: object) -> None:
        nonlocal asked
        asked = True
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if terminate:
            signal.raise_signal(signal.SIGTERM)
        log.warning("%s", warning)

    signal.signal(signal.SIGINT, ask)
    try:
        yield
    except multihost.Stopped:
        if not (asked and terminate):
            raise
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if asked:
        raise KeyboardInterrupt(ending) from None


def _gets_interrupts() -> bool:
    """Whether this thread does, with no handler of the user's."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    return in_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler
