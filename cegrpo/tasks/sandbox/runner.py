"""Runs a program's steps, inside the forked process, and reports on each.

The program shares this process, so it can reach every variable here, replace every function and write to the report.
A pass is therefore not a message but a password: the worker makes one for each step after the fork, and believes
nothing else. Before any of the program has run, each password is read straight onto the interpreter's evaluation stack,
beside the functions that will run its step and send it. No name, frame attribute or `gc` call reaches that stack, and
an exception empties it.
"""

from mmap import mmap
from os import read, write
from textwrap import dedent

from cegrpo.tasks.sandbox.program import Program
from cegrpo.tasks.sandbox.stage import Stage

LINE_BYTES = 33  # a password and its newline
STARTED = b"started"
FAILED = b"!"


def run(program: Program, inbox: int, report: int, sheet: mmap | None) -> None:
    """Writes STARTED to `report`, then a line for each step: its password, or FAILED and a reason.

    `inbox` holds the passwords, the last step's first. A snapshot is written on `sheet`.
    """
    stage = Stage(sheet)

    def step(i: int) -> None:
        if i < 0:
            write(report, STARTED + b"\n")
            return
        kind, code = program[i].kind, dedent(program[i].code)
        try:
            # Everything up to `step(i - 1)` is on the stack before the earlier steps run; its None is `exec`'s locals.
            # This must stay one line: a trace function can jump between lines, but not within one.
            write(report, (read(inbox, LINE_BYTES), exec(code, stage.namespace, step(i - 1)), stage.check(kind))[0])  # type: ignore[func-returns-value]
        except BaseException as error:
            reason = " ".join(f"{type(error).__name__}: {error}"[:200].split())
            stage.discard()
            write(report, FAILED + reason.encode(errors="replace") + b"\n")
        stage.advance()

    step(len(program) - 1)
