"""The commands that read saved results, and load no model: `regrade`, `compare` and `fidelity`."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from cegrpo.cli.command import Commands, Output, add_command
from cegrpo.runtime import files
from cegrpo.runtime.errors import UserError

if TYPE_CHECKING:
    from cegrpo.evaluation.store import EvaluationStore
    from cegrpo.synthesis.llm_client import Endpoint

ENDPOINT = "MODEL,URL[,KEY_VARIABLE]"
MOST_LISTED = 10  # Of the unusable rows or failed renders, in a terminal.
_FOLDER = "WORKDIR/benchmarks/LABEL, or WORKDIR if it has only one"


def add(commands: Commands) -> None:
    parser = add_command(commands, "regrade", "grade an evaluation's saved responses again", _regrade)
    parser.add_argument("folder", help=_FOLDER)
    parser.add_argument(
        "--judge", action="append", default=[], metavar=ENDPOINT, help="give it twice, or use the rules"
    )
    parser = add_command(commands, "compare", "compare runs over their seeds, or two evaluations", _compare)
    parser.add_argument("folders", nargs="+", metavar="folder", help=f"runs or a sweep; or two of {_FOLDER}")
    add = parser.add_argument_group("for runs").add_argument
    add("--baseline", help="a group's label or a run's folder; by default the GRPO that is best on validation")
    add("--by", metavar="TAG", help="also split the results by a tag of the problems, such as steps")
    add("--tune", action="append", default=[], metavar="KEY", help="keep each method's best value on validation")
    add("--html", metavar="FILE", help="also write a page with the curves")
    add = parser.add_argument_group("for evaluations").add_argument
    add("--sft", metavar="FOLDER", help="the SFT model's evaluation, to set the margin against event count")
    parser = add_command(commands, "fidelity", "measure how well an evaluation's code redraws the diagrams", _fidelity)
    parser.add_argument("folder", help=_FOLDER)
    parser.add_argument("--judge", metavar=ENDPOINT, help="a vision model that scores each fact")
    parser.add_argument("--facts", type=Path, help="a file of each diagram's facts; by default the judge lists them")


def endpoint(text: str) -> "Endpoint":
    """A missing or malformed key is reported now, and not after hours of generation."""
    from cegrpo.synthesis.llm_client import Endpoint, read_key

    parsed = Endpoint.parse(text)
    read_key(parsed)
    return parsed


def panel(flags: Sequence[str]) -> list["Endpoint"]:
    """No judges, or two."""
    judges = [endpoint(flag) for flag in flags]
    different = {(judge.model, judge.url) for judge in judges}
    if judges and (len(judges) != 2 or len(different) != 2):
        raise UserError("grading takes two different judges, which must agree: give --judge once for each")
    return judges


def graded(store: "EvaluationStore", judges: Sequence["Endpoint"]) -> Output:
    from cegrpo.evaluation.grading import grade_evaluation
    from cegrpo.report import evaluations

    report = grade_evaluation(store, judges)
    store.publish("report", report, evaluations.evaluation(report))
    return report, evaluations.evaluation(report, MOST_LISTED)


def _regrade(args: argparse.Namespace) -> Output:
    from cegrpo.evaluation.store import EvaluationStore

    return graded(EvaluationStore.find(args.folder), panel(args.judge))


def _compare(args: argparse.Namespace) -> Output:
    """Two runs that both hold evaluations could be meant either way. Those are compared, unless a flag is for runs."""
    from cegrpo.evaluation.store import EvaluationStore

    has_run_flags = args.tune or any(flag is not None for flag in (args.baseline, args.by, args.html))
    may_be_evaluations = len(args.folders) == 2 and not has_run_flags
    if args.sft is not None:
        if not may_be_evaluations:
            raise UserError("--sft goes with two evaluations' folders, and with no flag for runs")
        return _compare_evaluations(args)
    if may_be_evaluations and all(EvaluationStore.all_in(folder) for folder in args.folders):
        return _compare_evaluations(args)
    return _compare_runs(args)


def _compare_evaluations(args: argparse.Namespace) -> Output:
    from cegrpo.analysis.event_counts import against_events
    from cegrpo.evaluation.comparison import compare_evaluations
    from cegrpo.evaluation.store import EvaluationStore
    from cegrpo.report import evaluations, studies, tables

    first, second = (EvaluationStore.find(folder) for folder in args.folders)
    report = compare_evaluations(first, second)
    text = evaluations.comparison(report)
    if args.sft is not None:
        report["events"] = against_events(EvaluationStore.find(args.sft), first, second)
        text += "\n\n" + tables.markdown(studies.of_event_counts(report["events"]))
    return report, text


def _compare_runs(args: argparse.Namespace) -> Output:
    if args.html is not None and not args.html.lower().endswith((".html", ".htm")):  # It may have swallowed a folder.
        raise UserError(f"--html takes the name of a file that ends in .html, which {args.html!r} is not")
    from cegrpo.analysis.compare import compare_runs
    from cegrpo.report import comparisons

    report = compare_runs(args.folders, args.baseline, args.by, args.tune)
    text = comparisons.as_markdown(report)
    if args.html is None:
        return report, text
    from cegrpo.report import page  # It brings Matplotlib and the sandbox.

    file = files.locate(args.html)
    files.write(file, page.comparison(report).encode("utf-8", errors="backslashreplace"))
    return report, f"{text}\n\nThe curves are in {file}"


def _fidelity(args: argparse.Namespace) -> Output:
    if args.facts and not args.judge:
        raise UserError("--facts needs a --judge to score them")
    from cegrpo.evaluation.store import EvaluationStore
    from cegrpo.report import evaluations
    from cegrpo.stages import fidelity

    store = EvaluationStore.find(args.folder)
    judge = endpoint(args.judge) if args.judge else None
    report = fidelity.measure(store, judge, args.facts.expanduser() if args.facts else None)
    store.publish("fidelity", report, evaluations.fidelity(report))
    return report, evaluations.fidelity(report, MOST_LISTED)
