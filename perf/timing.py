"""Timing and memory, the same way on each side."""

import math
import resource
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

from perf.cases import Job

T = TypeVar("T")
Result = dict[str, Any]
HOPELESS = 1.15  # Times an earlier peer's seconds.

_compiling: list[tuple[float, float]] = []


def watch_compilation() -> None:
    """Call it once on a side that uses JAX."""
    import jax

    def note(event: str, start_time: float, end_time: float, **kwargs: str | int) -> None:
        if event.startswith("/jax/core/compile/"):
            _compiling.append((start_time, end_time))

    jax.monitoring.register_event_time_span_listener(note)


def compile_seconds() -> float:
    """Spent tracing, lowering and compiling since the last call. Nested spans count once."""
    total = reached = 0.0
    for start, end in sorted(_compiling):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    _compiling.clear()
    return total


def timed(work: Callable[[], T]) -> tuple[float, T]:
    start = time.perf_counter()
    output = work()
    return time.perf_counter() - start, output


def measure(job: Job, work: Callable[[], T], warm_up: Callable[[], object] | None = None) -> tuple[Result, T]:
    """The seconds of each run, and the last one's output. `work` must wait for its device."""
    hopeless = HOPELESS * (job.to_beat or math.inf)
    compile_seconds()
    if warm_up and job.repeats:
        warm_up()
        compiling = compile_seconds()
    else:
        first, output = timed(work)
        compiling = compile_seconds()
        if not job.repeats or first - compiling > hopeless:
            return {"seconds": [first - compiling], "compile_seconds": compiling}, output
    seconds = []
    for _ in range(job.repeats):
        took, output = timed(work)
        seconds.append(took)
        if seconds[0] > hopeless:
            break
    return {"seconds": seconds, "compile_seconds": compiling}, output


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
