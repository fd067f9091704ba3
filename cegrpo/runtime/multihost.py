"""What the hosts of a run decide together. With one host, each function is the plain thing.

Hosts work alone between meetings, and all meet in the same order. They meet through the key-value store of JAX's
coordinator, not on the chips, so that a wait has a deadline and can name who is missing.
"""

import contextlib
import dataclasses
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from cegrpo.runtime.errors import UserError

STOPPED, RETRY = 143, 75  # Exit statuses: the shell's for SIGTERM, and EX_TEMPFAIL.
T = TypeVar("T")


class Stopped(Exception):
    """A host was sent SIGTERM. All hosts raise this at the same meeting."""

    def __str__(self) -> str:
        return "stopped by SIGTERM: run the same command to resume"


class HostLost(UserError):
    """Another host hung or failed."""


@dataclasses.dataclass
class _Pod:
    index: int = 0
    count: int = 1
    store: Any = None
    coordinates: bool = False
    timeout: float = 0
    meetings: int = 0
    asked_to_stop: bool = False


_pod = _Pod()


def connect(index: int, count: int, store: Any, coordinates: bool, timeout: float) -> None:
    """`coordinates` is whether the store lives in this process."""
    _pod.index, _pod.count, _pod.store, _pod.coordinates, _pod.timeout = index, count, store, coordinates, timeout


def count() -> int:
    return _pod.count


def index() -> int:
    return _pod.index


def is_main() -> bool:
    """Whether this is the first host, which alone writes the run's files."""
    return _pod.index == 0


def local_indices(costs: Sequence[float]) -> list[int]:
    """The indices of this host's items."""
    return deal(costs, _pod.count)[_pod.index]


def deal(costs: Sequence[float], count: int) -> list[list[int]]:
    """The indices of each of `count` hosts' items. Each, dearest first, goes to the host with the least work so far."""
    loads, shares = [(0.0, 0)] * count, [list[int]() for _ in range(count)]
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        host = loads.index(min(loads))
        loads[host] = (loads[host][0] + costs[item], loads[host][1] + 1)
        shares[host].append(item)
    return [sorted(own) for own in shares]


def allgather(value: T, purpose: str, patient: bool = False) -> list[T]:
    """A meeting, which gives every host's value in order. This host's is the very object. `patient` waits forever."""
    own = (_pod.asked_to_stop, purpose, value)
    notes = _exchange(own, purpose, patient) if _pod.count > 1 else [own]
    if any(stop for stop, _, _ in notes):
        raise Stopped
    if other := next((theirs for _, theirs, _ in notes if theirs != purpose), None):
        raise UserError(f"This host is at {purpose!r} and another at {other!r}: give all the same command and data")
    return [value for _, _, value in notes]


def broadcast(function: Callable[[], T], purpose: str, patient: bool = False) -> T:
    """What `function` returns on the first host, which alone calls it."""
    values: list[Any] = allgather(function() if is_main() else None, purpose, patient)
    return values[0]


def assert_equal(value: object, what: str) -> None:
    values = allgather(value, f"comparing {what}")
    if odd := next((host for host, theirs in enumerate(values) if theirs != values[0]), None):
        raise UserError(f"Hosts 0 and {odd} differ in {what}: give all the same command and data")


def stop_if_asked() -> None:
    """Ends work that a host does alone. The others learn of it at their next meeting."""
    if _pod.asked_to_stop:
        allgather(None, "stopping")


@contextlib.contextmanager
def stoppable() -> Iterator[None]:
    """Turns SIGTERM into `Stopped` at the next meeting or `stop_if_asked`, where no update is half done."""
    before = signal.signal(signal.SIGTERM, lambda *_: setattr(_pod, "asked_to_stop", True))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
        _pod.asked_to_stop = False


@contextlib.contextmanager
def deadline(purpose: str) -> Iterator[None]:
    """Guards work on all hosts' chips. A collective cannot be interrupted, so past the deadline the process ends."""
    message = f"cegrpo: {purpose} took over hosts.timeout_seconds={_pod.timeout:g}: a host or a chip has hung"
    timer = threading.Timer(_pod.timeout, _exit, (RETRY, message))
    if _pod.count > 1:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def barrier(purpose: str) -> contextlib.AbstractContextManager[None]:
    """A meeting, so that no host starts a collective that another has stopped short of, and then a deadline."""
    allgather(None, purpose)
    return deadline(purpose)


def leave(status: int, reason: str) -> None:
    """On a pod, tells the others why this host is ending early, and exits. JAX's own exit would wait for them all."""
    if _pod.count == 1:
        return
    with contextlib.suppress(RuntimeError):  # The coordinator may be gone.
        _pod.store.key_value_set(f"cegrpo/left/{_pod.index}", reason)
        for _ in range(100):
            if len(_pod.store.key_value_dir_get("cegrpo/left/")) == _pod.count:
                break
            time.sleep(0.1)
    time.sleep(_pod.coordinates)  # The coordinator goes last, as JAX aborts any host that outlives it.
    _exit(status, "")


def _exchange(own: Any, purpose: str, patient: bool) -> list[Any]:
    store, limit = _pod.store, time.monotonic() + _pod.timeout
    _pod.meetings += 1
    store.key_value_set_bytes(f"cegrpo/{_pod.meetings}/{_pod.index}", pickle.dumps(own))

    def wait_for(host: int) -> Any:
        while True:
            try:
                return pickle.loads(store.blocking_key_value_get_bytes(f"cegrpo/{_pod.meetings}/{host}", 5000))
            except RuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise HostLost(f"The coordinator was lost during {purpose}: {error}") from error
            for key, reason in store.key_value_dir_get("cegrpo/left/"):
                raise HostLost(f"Host {key.rpartition('/')[2]} ended the run: {reason}")
            if time.monotonic() > limit and not patient:
                raise HostLost(f"Host {host} did not come to {purpose} within hosts.timeout_seconds={_pod.timeout:g}")

    notes = [own if host == _pod.index else wait_for(host) for host in range(_pod.count)]
    store.key_value_delete(f"cegrpo/{_pod.meetings - 1}/{_pod.index}")  # All are here, so all have read it.
    return notes


def _exit(status: int, message: str) -> None:
    print(message, file=sys.stderr, flush=True)
    sys.stdout.flush()
    os._exit(status)
