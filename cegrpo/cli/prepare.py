"""`cegrpo data prepare` and `cegrpo data overlap`."""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from cegrpo.cli.command import Commands, Output, add_command
from cegrpo.runtime.errors import DataError
from cegrpo.types import Problem, Skipped

if TYPE_CHECKING:
    from cegrpo.data.decontaminate import Index

log = logging.getLogger(__name__)


def add(data: Commands) -> None:
    parser = add_command(data, "prepare", "build a source into a TFDS data set to train on", _prepare)
    parser.add_argument("source", help="PATH or NAME:PATH")
    parser.add_argument("--name", required=True, help="the data set's name, as a mix gives it")
    parser.add_argument("--out", required=True, help="the folder of prepared data sets, local or gs://")
    summary = "an evaluation source; may be given several times"
    parser.add_argument("--against", action="append", metavar="SOURCE", help=f"leave out what repeats {summary}")
    parser.add_argument(
        "--warmup",
        nargs="?",
        const="",
        metavar="THEOREMS",
        help="write Geometry3K's warm-up traces, with the steps of a FormalGeo7K file if one is given",
    )
    parser.add_argument("--unfiltered", action="store_true", help="keep traces without putting them through the filter")
    parser.add_argument("--no_isolation", action="store_true", help="run traces' code even if it cannot be isolated")

    parser = add_command(data, "overlap", "list the problems that repeat an evaluation problem", _overlap)
    parser.add_argument("source", help="the training source: PATH or NAME:PATH")
    parser.add_argument("--against", action="append", metavar="SOURCE", required=True, help=summary)


def _prepare(args: argparse.Namespace) -> Output:
    from cegrpo.data import prepared_writer
    from cegrpo.tasks.sandbox import Sandbox
    from cegrpo.tasks.scorer import Scorer

    prepared_writer.check_name(args.name)
    if not args.out:
        raise DataError("--out must name a folder")
    rows = _rows(args.source) if args.warmup is None else _warmed_up(args.source, args.warmup)
    index, unread = _index(args.against) if args.against else (None, {})
    with contextlib.ExitStack() as stack:
        # Problems with no trace need no sandbox.
        scorer = functools.cache(lambda: Scorer(stack.enter_context(Sandbox(require_isolation=not args.no_isolation))))
        report = prepared_writer.prepare(
            rows,
            args.name,
            args.out,
            trace_filter=None if args.unfiltered else lambda problems: scorer().trace_faults(problems),
            against=index,
            origin={"source": args.source, "against": args.against or []},
        )
    where = f"{'in' if report.new else 'already in'} {report.folder}"
    lines = [f"{report.problems} problems, {report.traces} with a trace, {where}"]
    lines += [f"{count} skipped: {reason}" for reason, count in report.skipped.items()]
    lines += [f"{count} traces rejected: {reason}" for reason, count in report.rejected_traces.items()]
    lines += [f"{report.pairs} overlapping pairs, in {prepared_writer.OVERLAP_FILE}"] * bool(index)
    return dataclasses.asdict(report) | {"not_compared": unread}, "\n".join(lines)


def _overlap(args: argparse.Namespace) -> Output:
    from cegrpo.data.prepared_writer import batches

    rows = _rows(args.source)
    index, unread = _index(args.against)
    found = []
    for batch in batches(_usable(rows, args.source, unread)):
        found += index.pairs(batch)
    pairs, repeats = [pair for pairs in found for pair in pairs], sum(map(bool, found))
    lines = [
        f"{pair.id!r} repeats {pair.against_id!r} of {pair.against}: by {pair.by}, likeness {pair.likeness:.2f}, "
        f"{'same' if pair.same_answer else 'another'} answer"
        for pair in pairs
    ]
    lines.append(f"{repeats} of {len(found)} problems repeat an evaluation problem, in {len(pairs)} pairs")
    counts = {"problems": len(found), "overlapping": repeats, "not_compared": unread}
    return counts | {"pairs": list(map(dataclasses.asdict, pairs))}, "\n".join(lines)


def _rows(source: str) -> Iterator[Problem | Skipped]:
    """Reads the first row at once, so that a mistyped source fails before anything slow."""
    from tqdm.auto import tqdm

    from cegrpo.stages import splits

    rows = splits.rows(source)
    first = list(itertools.islice(rows, 1))
    return iter(tqdm(itertools.chain(first, rows), unit=" rows", delay=2, mininterval=1, leave=False, disable=None))


def _warmed_up(source: str, theorems: str) -> Iterator[Problem | Skipped]:
    """A problem whose annotation gives no trace stays, without one."""
    from cegrpo.synthesis.geometry3k.traces import geometry3k_traces

    rows = list(_rows(source))  # Geometry3K is small, and its images are files.
    problems = [row for row in rows if isinstance(row, Problem)]
    traced, untraced = geometry3k_traces(problems, Path(theorems).expanduser() if theorems else None)
    if untraced and not traced:
        raise DataError(f"--warmup can write no trace for {source}: {untraced[0].reason}")
    by_id = {problem.id: problem for problem in traced}
    return (by_id.get(row.id, row) if isinstance(row, Problem) else row for row in rows)


def _index(sources: Sequence[str]) -> tuple["Index", dict[str, int]]:
    """The evaluation problems, and for each source that has some, how many rows could not be read."""
    from cegrpo.data.benchmarks import for_evaluation
    from cegrpo.data.decontaminate import Index

    streams = {source: _rows(for_evaluation(source)) for source in sources}
    unread: dict[str, int] = {}
    return Index((source, row) for source, rows in streams.items() for row in _usable(rows, source, unread)), unread


def _usable(rows: Iterator[Problem | Skipped], source: str, unread: dict[str, int]) -> Iterator[Problem]:
    """The problems. The other rows are counted in `unread`, with a warning, as an overlap could hide in them."""
    problems, skipped = 0, []
    for row in rows:
        if isinstance(row, Problem):
            problems += 1
            yield row
        else:
            skipped.append(row)
    if skipped:
        unread[source], example = len(skipped), f"{skipped[0].id}: {skipped[0].reason}"
        if not problems:
            raise DataError(f"{source} has no usable problem to compare ({example})")
        log.warning("%d unusable rows of %s were not compared, such as %s", len(skipped), source, example)
