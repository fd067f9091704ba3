"""The figures that responses' code draws. That code runs in the sandbox, and nowhere else."""

import dataclasses
import io
import time
from collections.abc import Sequence

from PIL import Image, ImageOps

from cegrpo.rollout import dump
from cegrpo.tasks.geometry.actions import action_faults, program_of
from cegrpo.tasks.geometry.reward import GEOMETRY
from cegrpo.tasks.geometry.trace import Trace, parse
from cegrpo.tasks.sandbox import Sandbox
from cegrpo.tasks.sandbox.program import Program, Verdict

MAX_DRAWINGS = 96
MAX_SECONDS = 20.0  # After this no batch starts, since each program may use all of its limit.
_BATCH = 8


@dataclasses.dataclass(frozen=True)
class Figure:
    """`picture` is a WebP file, or why there is none. `faults` has each invalid action's, by where its tag starts."""

    picture: bytes | str
    faults: dict[int, str] = dataclasses.field(default_factory=dict)


def traces(branches: Sequence[dump.Record]) -> dict[str, Trace]:
    """By its text, each response that is a valid trace of geometry, and so has code to run."""
    return {text: parse(text) for text in (branch["response"] for branch in branches) if GEOMETRY.events(text)}


def draw(branches: Sequence[dump.Record], sandbox: Sandbox) -> dict[str, Figure]:
    """The figure of each of the `traces`. Within the limits, the earlier branches are drawn first."""
    parsed = traces(branches)
    # The reward keeps no reasons, so they are found again, unless it says that there are none.
    faulty = {branch["response"] for branch in branches if not branch["score"] or branch["score"]["action_rate"] < 1}
    doubted = {program_of(trace) for text, trace in parsed.items() if text in faulty}
    programs = [*dict.fromkeys(map(program_of, parsed.values()))][:MAX_DRAWINGS]
    pictures: dict[Program, bytes | str] = {}
    verdicts: dict[Program, Verdict] = {}
    deadline = time.monotonic() + MAX_SECONDS
    while programs and time.monotonic() < deadline:
        batch, programs = programs[:_BATCH], programs[_BATCH:]
        for program, drawn in zip(batch, sandbox.draw_programs(batch), strict=True):
            pictures[program] = f"No figure: {drawn}" if isinstance(drawn, str) else _cropped(drawn.png)
        checked = [program for program in batch if program in doubted]
        verdicts |= dict(zip(checked, sandbox.run_all(checked), strict=True))
    figures = {}
    for text, trace in parsed.items():
        program = program_of(trace)
        faults = zip(trace.actions, action_faults(trace, verdicts[program]), strict=True) if program in verdicts else ()
        figures[text] = Figure(
            pictures.get(program, "Not drawn: the page has reached its limit"),
            {action.start: fault for action, fault in faults if fault},
        )
    return figures


def _cropped(png: bytes) -> bytes:
    picture = Image.open(io.BytesIO(png))
    return dump.thumbnail(ImageOps.expand(picture.crop(ImageOps.invert(picture).getbbox()), 16, "white"))
