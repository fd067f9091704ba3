"""`cegrpo data check`."""

import argparse
import dataclasses

from cegrpo.cli.command import Commands, Output, add_command


def add(data: Commands) -> None:
    add_command(data, "check", "read every row of a source", _check).add_argument("source", help="PATH or NAME:PATH")


def _check(args: argparse.Namespace) -> Output:
    from cegrpo.splits import read

    split = read(args.source)
    lines = [f"{len(split.problems)} problems, {len(split.skipped)} skipped"]
    lines += [f"{row.id}: {row.reason}" for row in split.skipped]
    return {"problems": len(split.problems), "skipped": list(map(dataclasses.asdict, split.skipped))}, "\n".join(lines)
