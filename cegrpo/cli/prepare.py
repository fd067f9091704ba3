"""`cegrpo data prepare` and `cegrpo data overlap`."""

import argparse
import dataclasses

from cegrpo.cli.command import Commands, Output, add_command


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
    from cegrpo.data.prepared_writer import OVERLAP_FILE
    from cegrpo.tools.prepare_data import prepare_source

    report, not_compared = prepare_source(
        args.source,
        args.name,
        args.out,
        against=args.against or (),
        warmup=args.warmup,
        filter_traces=not args.unfiltered,
        require_isolation=not args.no_isolation,
    )
    where = "in" if report.new else "already in"
    lines = [f"{report.problems} problems, {report.traces} with a trace, {where} {report.folder}"]
    lines += [f"{count} skipped: {reason}" for reason, count in report.skipped.items()]
    lines += [f"{count} traces rejected: {reason}" for reason, count in report.rejected_traces.items()]
    if args.against:
        lines.append(f"{report.pairs} overlapping pairs, in {OVERLAP_FILE}")
    return dataclasses.asdict(report) | {"not_compared": not_compared}, "\n".join(lines)


def _overlap(args: argparse.Namespace) -> Output:
    from cegrpo.tools.prepare_data import find_overlap

    found = find_overlap(args.source, args.against)
    lines = [
        f"{pair.id!r} repeats {pair.against_id!r} of {pair.against}: by {pair.by}, likeness {pair.likeness:.2f}, "
        f"{'same' if pair.same_answer else 'another'} answer"
        for pair in found.pairs
    ]
    lines.append(
        f"{found.overlapping} of {found.problems} problems repeat an evaluation problem, in {len(found.pairs)} pairs"
    )
    return dataclasses.asdict(found), "\n".join(lines)
