"""What the hosts of a run decide together. With one host, each function is the plain thing.

`allgather`, `broadcast`, `barrier` and `assert_equal` block until every host has called them, so all hosts must make
the same calls in the same order. They go through the key-value store of JAX's coordinator, not over the chips, so that
a wait has a deadline and can name who is missing.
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
from typing import Any, NamedTuple, TypeVar

from cegrpo.runtime.errors import UserError

STOPPED, RETRY = 143, 75  # Exit statuses: the shell's for SIGTERM, and EX_TEMPFAIL.
T = TypeVar("T")


class Stopped(Exception):
    """A host was sent SIGTERM. All hosts raise this from the same allgather."""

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
    allgathers: int = 0
    asked_to_stop: bool = False


class _Message(NamedTuple):
    value: Any
    purpose: str
    asked_to_stop: bool


_pod = _Pod()


def connect(index: int, count: int, store: Any, coordinates: bool, timeout: float) -> None:
    """`coordinates` is whether the store lives in this process."""
    _pod.index = index
    _pod.count = count
    _pod.store = store
    _pod.coordinates = coordinates
    _pod.timeout = timeout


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
    loads = [0.0] * count
    shares: list[list[int]] = [[] for _ in range(count)]
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        host = min(range(count), key=lambda host: (loads[host], len(shares[host])))
        loads[host] += costs[item]
        shares[host].append(item)
    return [sorted(share) for share in shares]


def allgather(value: T, purpose: str, patient: bool = False) -> list[T]:
    """Every host's value, in the hosts' order. This host's is the very object. `patient` waits forever."""
    own = _Message(value, purpose, _pod.asked_to_stop)
    messages = _exchange(own, patient) if _pod.count > 1 else [own]
    if any(message.asked_to_stop for message in messages):
        raise Stopped
    for message in messages:
        if message.purpose != purpose:
            raise UserError(
                f"This host is at {purpose!r} and another at {message.purpose!r}: give all the same command and data"
            )
    return [message.value for message in messages]


def broadcast(function: Callable[[], T], purpose: str, patient: bool = False) -> T:
    """What `function` returns on the first host, which alone calls it."""
    values: list[Any] = allgather(function() if is_main() else None, purpose, patient)
    return values[0]


def assert_equal(value: object, what: str) -> None:
    values = allgather(value, f"comparing {what}")
    for host in range(1, len(values)):
        if values[host] != values[0]:
            raise UserError(f"Hosts 0 and {host} differ in {what}: give all the same command and data")


def stop_if_asked() -> None:
    """Ends work that a host does alone. The others learn of it at their next allgather."""
    if _pod.asked_to_stop:
        allgather(None, "stopping")


@contextlib.contextmanager
def stoppable() -> Iterator[None]:
    """Turns SIGTERM into `Stopped` at the next allgather or `stop_if_asked`, where no update is half done."""

    def ask_to_stop(*_: object) -> None:
        _pod.asked_to_stop = True

    before = signal.signal(signal.SIGTERM, ask_to_stop)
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
    """Waits for all hosts, so that none starts a collective that another has stopped short of. Gives a `deadline`."""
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
    if _pod.coordinates:
        time.sleep(1)  # The coordinator goes last, as JAX aborts any host that outlives it.
    _exit(status, "")


def _exchange(own: _Message, patient: bool) -> list[_Message]:
    store, purpose = _pod.store, own.purpose
    limit = time.monotonic() + _pod.timeout
    _pod.allgathers += 1
    store.key_value_set_bytes(f"cegrpo/{_pod.allgathers}/{_pod.index}", pickle.dumps(own))

    def wait_for(host: int) -> _Message:
        while True:
            try:
                return pickle.loads(store.blocking_key_value_get_bytes(f"cegrpo/{_pod.allgathers}/{host}", 5000))
            except RuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise HostLost(f"The coordinator was lost during {purpose}: {error}") from error
            for key, reason in store.key_value_dir_get("cegrpo/left/"):
                raise HostLost(f"Host {key.rpartition('/')[2]} ended the run: {reason}")
            if time.monotonic() > limit and not patient:
                raise HostLost(f"Host {host} did not come to {purpose} within hosts.timeout_seconds={_pod.timeout:g}")

    messages = [own if host == _pod.index else wait_for(host) for host in range(_pod.count)]
    store.key_value_delete(f"cegrpo/{_pod.allgathers - 1}/{_pod.index}")  # All are here, so all have read it.
    return messages


def _exit(status: int, message: str) -> None:
    print(message, file=sys.stderr, flush=True)
    sys.stdout.flush()
    os._exit(status)
