"""The playground's puzzles as problems."""

import io
import itertools
import zlib

import numpy as np

from cegrpo.playground import chains, diagrams, teacher
from cegrpo.playground.puzzles import SPLITS, Puzzle, puzzles_by_kind
from cegrpo.runtime.errors import DataError
from cegrpo.types import Problem


def problems(split: str, count: int | None = None) -> list[Problem]:
    """The first `count` of a split. Kinds of puzzle take turns, so a few problems have them all."""
    if split.startswith("chains"):
        return chains.problems(split.removeprefix("chains"), count)
    if split not in SPLITS:
        raise DataError(f"The playground has no split {split!r}, only {', '.join(dict.fromkeys(SPLITS))}")
    kinds = [sorted(kind, key=_number) for kind in puzzles_by_kind(split)]
    in_turn = filter(None, itertools.chain(*itertools.zip_longest(*kinds)))
    return [_problem(puzzle, with_trace=split == "sft") for puzzle in itertools.islice(in_turn, count)]


def _number(puzzle: Puzzle) -> int:
    return zlib.crc32(puzzle.id.encode())


def _problem(puzzle: Puzzle, with_trace: bool) -> Problem:
    rng, image = np.random.default_rng(_number(puzzle)), io.BytesIO()
    diagrams.draw(puzzle, rng).save(image, "PNG", compress_level=1)
    return Problem(
        id=puzzle.id,
        image=image.getvalue(),
        question=puzzle.question,
        answer=str(puzzle.solve()[-1].value),
        trace=teacher.trace(puzzle, teacher.attempt(puzzle, rng)) if with_trace else None,
        metadata={"family": puzzle.figure.family, "steps": len(puzzle.route)},
    )
