"""`cegrpo data synthesize`."""

import argparse
from pathlib import Path
from typing import Any

from cegrpo.cli.command import Commands, Output, add_command
from cegrpo.cli.measurements import ENDPOINT
from cegrpo.runtime import files
from cegrpo.runtime.errors import DataError


def add(data: Commands) -> None:
    parser = add_command(data, "synthesize", "write traces for a source with two teacher models", _synthesize)
    flag = parser.add_argument
    flag("source", help="PATH or NAME:PATH")
    flag("--out", required=True, metavar="DIR", help="a new folder, or one to resume")
    flag("--vision", required=True, metavar=ENDPOINT, help="the teacher that redraws each image as a program")
    flag("--solver", required=True, metavar=ENDPOINT, help="the teacher that solves the problem from that program")
    flag("--limit", type=_count, metavar="N", help="take only the first N rows")
    flag("--attempts", type=_count, default=1, metavar="N", help="tries for each problem (default: 1)")
    flag("--concurrency", type=_count, default=8, metavar="N", help="requests at once (default: 8)")
    flag("--max_tokens", type=_count, metavar="N", help="the longest reply (default: the server's)")
    flag("--hide_answer", action="store_true", help="do not show the solver the reference answer")
    flag("--no_isolation", action="store_true", help="run the teachers' code even where the kernel cannot confine it")


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) < 10**9:
        raise argparse.ArgumentTypeError("must be a whole number from 1")
    return int(text)


def _synthesize(args: argparse.Namespace) -> Output:
    from cegrpo.synthesis.llm_client import Endpoint
    from cegrpo.synthesis.synthesize import Settings
    from cegrpo.tools.synthesize_data import synthesize_source

    settings = Settings(
        vision=Endpoint.parse(args.vision),
        solver=Endpoint.parse(args.solver),
        attempts=args.attempts,
        show_answer=not args.hide_answer,
        max_tokens=args.max_tokens,
        concurrency=args.concurrency,
    )
    out = files.expand_home(args.out)
    report = synthesize_source(args.source, out, settings, args.limit, require_isolation=not args.no_isolation)
    text = _summary(report, out)
    if not report["kept"]:
        raise DataError(text)
    return report, text


def _summary(report: dict[str, Any], out: Path) -> str:
    rows, kept = report["rows"], report["kept"]
    lines = [f"Kept {kept:,} of {rows:,} rows ({kept / max(rows, 1):.1%}) in {out / 'problems.jsonl'}"]
    if kept < rows:
        lines.append(f"Rejected, with each reason in {out / 'rejected.jsonl'}:")
        lines += [f"{count:>9,}  {reason}" for reason, count in report["rejected"].items()]
    for name, used in report["tokens"].items():
        new = report["tokens_this_run"][name]
        lines.append(
            f"Tokens of the {name} teacher: {used['input']:,} in and {used['output']:,} out "
            f"({new['input']:,} and {new['output']:,} in this run)"
        )
    return "\n".join(lines)
