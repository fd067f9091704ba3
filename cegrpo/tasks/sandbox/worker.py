"""A worker: imports Matplotlib once, then forks a confined process for each program.

It reads a JSON program from each line of its input, and answers with a line. It never runs a program's code itself.
"""

import gc
import importlib
import json
import os
import random
import secrets
import stat
import sys
import sysconfig
from contextlib import suppress
from mmap import mmap
from pathlib import Path
from typing import NoReturn

import numpy as np

from cegrpo.tasks.sandbox import canvas, runner
from cegrpo.tasks.sandbox.jail import Jail
from cegrpo.tasks.sandbox.program import MAX_STEPS, SNAPSHOT, Limits, Program, Step, Verdict
from cegrpo.tasks.sandbox.watch import watch

# Programs can import these packages and the standard library. Matplotlib imports some of them only when it needs them.
_PACKAGES = ("numpy", "matplotlib", "mpl_toolkits.mplot3d", "contourpy", "PIL", "dateutil")
_PRELOADED = ("cmath", "fractions", "statistics", "numpy.linalg", "numpy.ma", "numpy.random")

# A step that ends its process costs a rerun without it. This bounds what one program can cost.
_MAX_RUNS = 3
_SHEET_BYTES = 1 << 22


def serve(limits: Limits) -> None:
    canvas.prepare()
    np.random.seed(0)
    library = _standard_library()
    jail = Jail(limits, [*library, *_preload()])
    sys.path[:] = map(str, library)
    offsets = _file_offsets()
    gc.collect()
    gc.freeze()  # a collection in a fork would copy every page that holds an object
    print(json.dumps({"protections": jail.protections, "missing": jail.missing}), flush=True)
    for line in sys.stdin:
        program = tuple(Step(*step) for step in json.loads(line))
        answer = _draw if program[-1].kind == SNAPSHOT else _judge
        print(json.dumps(answer(program, jail, limits, offsets)), flush=True)


def _draw(program: Program, jail: Jail, limits: Limits, offsets: dict[int, int]) -> Verdict:
    """Why it failed or None, and then its snapshot, which it wrote in memory that only this one fork shares."""
    with mmap(-1, _SHEET_BYTES) as sheet:
        outcomes, fatal = _fork(program, jail, limits, offsets, sheet)
        failure = next(filter(None, outcomes[:1] + outcomes[len(program) - 1 :]), fatal)
        return failure, None if failure else sheet[: sheet.find(b"\0")].decode(errors="replace")


def _judge(program: Program, jail: Jail, limits: Limits, offsets: dict[int, int]) -> Verdict:
    verdict: list[str | None] = ["it was not run"] * len(program)
    indices = list(range(min(len(program), MAX_STEPS)))
    for _ in range(_MAX_RUNS):
        outcomes, fatal = _fork(tuple(program[i] for i in indices), jail, limits, offsets)
        for index, outcome in zip(indices, outcomes, strict=False):
            verdict[index] = outcome
        if fatal:
            verdict[indices.pop(len(outcomes))] = fatal
        if verdict[0]:
            return (verdict[0], *["it was not run"] * (len(program) - 1))
        if len(outcomes) == len(indices):
            break
    return tuple(verdict)


def _fork(
    program: Program, jail: Jail, limits: Limits, offsets: dict[int, int], sheet: mmap | None = None
) -> tuple[list[str | None], str | None]:
    (inbox, to_inbox), (from_report, report), (from_output, output) = os.pipe(), os.pipe(), os.pipe()
    ours, theirs = (to_inbox, from_report, from_output), (inbox, report, output)
    pid = os.fork()
    if pid == 0:
        _close(ours)
        _become(program, jail, offsets, sheet, *theirs)
    _close(theirs)
    # Made after the fork, so that the program's copy of this memory does not hold them.
    passwords = [secrets.token_hex(runner.LINE_BYTES // 2).encode() for _ in program]
    os.write(to_inbox, b"".join(password + b"\n" for password in reversed(passwords)))
    try:
        return watch(pid, from_report, passwords, limits.cpu_seconds)
    finally:
        _close(ours)


def _become(
    program: Program, jail: Jail, offsets: dict[int, int], sheet: mmap | None, inbox: int, report: int, output: int
) -> NoReturn:
    try:
        for descriptor, offset in offsets.items():
            os.lseek(descriptor, offset, os.SEEK_SET)
        # This also takes away the worker's lines to the trainer.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.set_blocking(output, False)  # nobody reads it, so the pipe's capacity is the limit on output
        os.dup2(output, 1)
        os.dup2(output, 2)
        random.seed(0)
        jail.enter()
        runner.run(program, inbox, report, sheet)
    finally:
        os._exit(0)


def _close(descriptors: tuple[int, ...]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _standard_library() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    return [path for path in map(Path, sys.path) if (path == root or path.name == "lib-dynload") and path.is_dir()]


def _preload() -> list[Path]:
    """Imports what programs use, and returns the folders of the packages."""
    for name in _PRELOADED:
        importlib.import_module(name)
    return [Path(folder) for name in _PACKAGES for folder in importlib.import_module(name).__path__]


def _file_offsets() -> dict[int, int]:
    """Where each open font file stands. Forks share these offsets, so each must undo the last one's reading."""
    offsets = {}
    for descriptor in range(3, 256):
        with suppress(OSError):
            if stat.S_ISREG(os.fstat(descriptor).st_mode):
                offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return offsets
