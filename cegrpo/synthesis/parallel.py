"""A map over threads, for work that waits on a server."""

import itertools
import queue
import threading
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

from cegrpo.runtime.errors import UserError

T = TypeVar("T")
R = TypeVar("R")

# Items read ahead for each thread, so that one slow reply does not leave the others idle.
AHEAD = 8


def in_parallel(function: Callable[[T], R], items: Iterable[T], concurrency: int) -> Generator[R, None, None]:
    """`map(function, items)` with at most `concurrency` calls running and `AHEAD * concurrency` items held.

    An error in any call is raised as soon as it happens, ahead of earlier results. No call starts after that, or after
    Ctrl-C or `close()`. Running calls are not waited for: their threads are daemons, unlike a ThreadPoolExecutor's.
    """
    if concurrency < 1:
        raise UserError(f"concurrency must be at least 1, not {concurrency}")
    waiting: queue.SimpleQueue[tuple[int, T] | None] = queue.SimpleQueue()
    finished: queue.SimpleQueue[tuple[int, Any] | BaseException] = queue.SimpleQueue()
    stop = threading.Event()

    def work() -> None:
        while (job := waiting.get()) is not None and not stop.is_set():
            try:
                finished.put((job[0], function(job[1])))
            except BaseException as error:
                stop.set()
                finished.put(error)

    jobs, started = enumerate(items), 0
    results: dict[int, R] = {}
    try:
        for index in itertools.count():
            for job in itertools.islice(jobs, index + AHEAD * concurrency - started):
                waiting.put(job)
                started += 1
                if started <= concurrency:
                    threading.Thread(target=work, daemon=True).start()
            if index == started:
                return
            while index not in results or stop.is_set():
                outcome = finished.get()
                if isinstance(outcome, BaseException):
                    raise outcome
                results[outcome[0]] = outcome[1]
            yield results.pop(index)
    finally:
        stop.set()
        for _ in range(concurrency):
            waiting.put(None)
