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

from cegrpo import hosts, startup
from cegrpo.reward.sandbox import Sandbox

if TYPE_CHECKING:
    from cegrpo.evaluation.responder import Responder
    from cegrpo.pipeline import Run

# Errors are worded for the command line. These put their advice in Python.
_ADVICE = {
    r"`cegrpo (sft|harvest|rl)`": r"`experiment.\1()`",
    r"pass --config\.([\w.]+)=": r"set experiment.config.\1 = ",
    r"--workdir\b": "workdir",
}
log = logging.getLogger(__name__)


@dataclasses.dataclass
class _Held:
    key: object = None
    run: Run | None = None
    responder: Responder | None = None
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
def working(config: ConfigDict, workdir: epath.Path, read_only: bool = False) -> Iterator[Run]:
    """A run that has the devices to itself, and is closed afterwards."""
    with explained(), _open(config, workdir, read_only) as run, _interruptible():
        yield run


@contextlib.contextmanager
def reading(config: ConfigDict, workdir: epath.Path, owner: object) -> Iterator[Run]:
    """A read-only run, which stays open for `owner`'s next call with the same config."""
    key = (owner, config.to_dict())
    with explained():
        if _held.run is None or _held.key != key:
            _held.run = _open(config, workdir, read_only=True)
            _held.key = key
        with _held.run.precision():
            yield _held.run


def responder(run: Run, stage: str, step: int) -> Responder:
    """Of the run that `reading` gave. The weights are read only if they are not the ones last used."""
    if _held.responder is None or (_held.responder.stage, _held.responder.step) != (stage, step):
        _drop_weights()
        _held.responder = run.responder(stage)
    return _held.responder


@contextlib.contextmanager
def sandbox(settings: Mapping[str, Any] | None) -> Iterator[Sandbox | None]:
    """The open run's if it has these settings, and otherwise one for the moment. With no settings, none."""
    run = _held.run
    if settings is None:
        yield None
    elif run is not None and run.config.sandbox.to_dict() == settings and run.open_sandbox:
        yield run.open_sandbox
    else:
        with Sandbox(**{**settings, "workers": 1}) as started:
            yield started


@atexit.register
def release() -> None:
    """Ends the open run's sandbox, and frees its weights."""
    run, _held.run, _held.key = _held.run, None, None
    if run is not None:
        run.close()
    del run
    _drop_weights()


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Rewords an error's advice, and notes the error, whose frames may hold weights."""
    try:
        yield
    except BaseException as error:
        _held.failure = error
        for pattern, advice in _ADVICE.items():
            error.args = tuple(re.sub(pattern, advice, part) if isinstance(part, str) else part for part in error.args)
        if "RESOURCE_EXHAUSTED" in str(error):
            error.add_note("Out of device memory: lower config.sampler.pages or config.train.tokens_per_device.")
        raise


def _open(config: ConfigDict, workdir: epath.Path, read_only: bool) -> Run:
    import jax

    from cegrpo.pipeline import Run

    if jax.process_count() > 1:
        raise ValueError("An Experiment works on one host: on a pod, use the `cegrpo` command")
    release()
    return Run(config, workdir, read_only=read_only)


def _drop_weights() -> None:
    """Those in a failed call's frames too. They were left until now so that a debugger could see them."""
    error, _held.failure, _held.responder = _held.failure, None, None
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
    gc.collect()


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Makes a first interrupt stop the run as SIGTERM does, with its last whole step saved."""
    usual = signal.default_int_handler
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is not usual:
        yield
        return
    asked = False

    def ask(*_: object) -> None:
        nonlocal asked
        asked = True
        signal.signal(signal.SIGINT, usual)
        signal.raise_signal(signal.SIGTERM)
        log.warning("Stopping once the last whole step is saved. Interrupt again to stop at once")

    with hosts.stoppable():
        signal.signal(signal.SIGINT, ask)
        try:
            yield
        except hosts.Stopped:
            if not asked:
                raise
        finally:
            signal.signal(signal.SIGINT, usual)
    if asked:
        raise KeyboardInterrupt("stopped: make the same call again to resume") from None
