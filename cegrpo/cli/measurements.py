"""The commands that read saved results, and load no model: `regrade`, `compare` and `fidelity`."""

import argparse
import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cegrpo.cli.command import Commands, Output, add_command
from cegrpo.runtime.errors import UserError

if TYPE_CHECKING:
    from cegrpo.evaluation.judges import Ask
    from cegrpo.evaluation.responses import Suite
    from cegrpo.evaluation.store import Store
    from cegrpo.synthesis.llm_client import Endpoint

ENDPOINT = "MODEL,URL[,KEY_VARIABLE]"
MOST_LISTED = 10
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

    read_key(parsed := Endpoint.parse(text))
    return parsed


def panel(flags: Sequence[str]) -> list["Endpoint"]:
    judges = [*map(endpoint, flags)]
    if judges and not len(judges) == len({(judge.model, judge.url) for judge in judges}) == 2:
        raise UserError("grading takes two different judges, which must agree: give --judge once for each")
    return judges


@contextlib.contextmanager
def asking(store: "Store", endpoints: Sequence["Endpoint"]) -> Iterator[list["Ask"]]:
    """A function for each endpoint. Replies are cached in the evaluation's folder, or on this disk for a bucket."""
    if not endpoints:
        yield []
        return
    from cegrpo.evaluation.judges import CONCURRENCY
    from cegrpo.runtime.files import local_folder
    from cegrpo.synthesis.llm_client import Client

    def ask(client: Client, text: str, images: Sequence[Path | bytes], attempt: int) -> str:
        reply = client.ask(text, images, attempt=attempt)
        return "" if reply.truncated else reply.text

    cache = local_folder("replies", store.path) if "://" in store.path else Path(store.path)
    with contextlib.ExitStack() as stack:
        yield [functools.partial(ask, stack.enter_context(Client(each, cache, CONCURRENCY))) for each in endpoints]


def graded(store: "Store", judges: Sequence["Endpoint"]) -> Output:
    from cegrpo.evaluation import summary
    from cegrpo.report import evaluations

    with asking(store, judges) as asks:
        report = summary.report(store, asks, [judge.model for judge in judges])
    store.publish("report", report, evaluations.evaluation(report))
    return report, evaluations.evaluation(report, MOST_LISTED)


def playground_split(source: str) -> str:
    """The split that a source names, or "" if it is not the playground."""
    return source.removeprefix("playground:") if source.startswith("playground:") else ""


def read_suite(name: str, source: str, limit: int | None) -> "Suite":
    from cegrpo.data import benchmarks, mixtures, prepared_store, sources
    from cegrpo.evaluation.responses import Suite
    from cegrpo.runtime.errors import DataError
    from cegrpo.stages import splits

    if place := mixtures.place_of(source):
        source = mixtures.SCHEME + prepared_store.locate(place)
    elif not playground_split(source):
        source = sources.absolute(benchmarks.for_evaluation(source))
    split = splits.read(source, limit)
    if not split.problems:
        first = split.skipped[0]
        raise DataError(f"none of the {len(split.skipped)} rows of {source} is usable; {first.id}: {first.reason}")
    return Suite(name, source, split.problems, split.skipped)


def _regrade(args: argparse.Namespace) -> Output:
    from cegrpo.evaluation.store import Store

    return graded(Store.find(args.folder), panel(args.judge))


def _compare(args: argparse.Namespace) -> Output:
    """Two runs that both hold evaluations could be meant either way. Those are compared, unless a flag is for runs."""
    from cegrpo.evaluation.store import Store

    for_runs = any(flag is not None for flag in (args.baseline, args.by, args.html)) or args.tune
    if args.sft is not None and (for_runs or len(args.folders) != 2):
        raise UserError("--sft goes with two evaluations' folders, and with no flag for runs")
    if args.sft is not None or (len(args.folders) == 2 and not for_runs and all(map(Store.all_in, args.folders))):
        return _compare_evaluations(args)
    return _compare_runs(args)


def _compare_evaluations(args: argparse.Namespace) -> Output:
    from cegrpo.evaluation import comparison
    from cegrpo.evaluation.store import Store
    from cegrpo.report import evaluations

    first, second = map(Store.find, args.folders)
    report = comparison.compare(first, second)
    if args.sft is None:
        return report, evaluations.comparison(report)
    from cegrpo.analysis import event_counts
    from cegrpo.report import studies

    study = event_counts.against_events(Store.find(args.sft), first, second)
    return report | {
        "events": study
    }, f"{evaluations.comparison(report)}\n\n{studies.as_markdown(studies.of_benchmarks(study))}"


def _compare_runs(args: argparse.Namespace) -> Output:
    if args.html is not None and not args.html.lower().endswith((".html", ".htm")):  # It may have swallowed a folder.
        raise UserError(f"--html takes the name of a file that ends in .html, which {args.html!r} is not")
    from cegrpo.analysis import compare
    from cegrpo.report import studies
    from cegrpo.runtime import files

    report = compare.compare(args.folders, args.baseline, args.by, args.tune)
    text = studies.as_markdown(studies.of_runs(report), report["warnings"])
    if args.html is None:
        return report, text
    from cegrpo.report import page

    files.write(file := files.locate(args.html), page.comparison(report).encode("utf-8", errors="backslashreplace"))
    return report, f"{text}\n\nThe curves are in {file}"


def _fidelity(args: argparse.Namespace) -> Output:
    if args.facts and not args.judge:
        raise UserError("--facts needs a --judge to score them")
    from cegrpo.evaluation import fidelity, summary
    from cegrpo.evaluation.store import Store
    from cegrpo.playground import facts as playground
    from cegrpo.report import evaluations
    from cegrpo.tasks.sandbox import Sandbox

    store, judges = Store.find(args.folder), [endpoint(args.judge)] if args.judge else []
    manifest, (event_counts, unfinished) = store.manifest(), summary.finished(store)
    if manifest["settings"]["plain"]:
        raise UserError(f"{store.path} was made with --plain, so its responses have no perception code")
    ids = {name: [row.id for row in rows] for name, rows in event_counts.items()}
    results = {}
    with Sandbox(**manifest["sandbox"]) as sandbox, asking(store, judges) as asks:
        facts = _facts(store, ids, args.facts, asks[0]) if asks else {}
        for name, rows in event_counts.items():
            recall: fidelity.Recall | None = None
            known, scored_by = None, None
            if asks:
                recall, known, scored_by = fidelity.judged(asks[0], facts[name]), {*facts[name]}, judges[0].model
            elif split := playground_split(manifest["benchmarks"][name]["source"]):
                recall, known, scored_by = functools.partial(playground.recall, split), {*ids[name]}, "exactly"
            redrawn = fidelity.redraw(rows, manifest["settings"]["samples"], sandbox.draw_all, recall)
            results[name] = {"scored_by": scored_by} | fidelity.summarize(redrawn, known)
    report = {"folder": store.path, "benchmarks": results, "unfinished": unfinished}
    store.publish("fidelity", report, evaluations.fidelity(report))
    return report, evaluations.fidelity(report, MOST_LISTED)


def _facts(store: "Store", ids: dict[str, list[str]], file: Path | None, ask: "Ask") -> dict[str, dict[str, Any]]:
    """By benchmark and id, the facts of each diagram that has any."""
    from cegrpo.evaluation import fidelity, input_ablation, responses

    if file:
        texts = input_ablation.read_texts(file.expanduser(), ids)
    else:
        manifest = store.manifest()
        suites = [
            read_suite(name, manifest["benchmarks"][name]["source"], manifest["settings"]["limit"]) for name in ids
        ]
        for suite in suites:
            if responses.digest(suite) != manifest["benchmarks"][suite.name]["digest"]:
                raise UserError(f"{suite.source} has changed since it was evaluated: restore it, or pass --facts")
        texts = input_ablation.kept(store, "facts.json", suites, functools.partial(fidelity.list_facts, ask))
    return {
        name: {id: facts for id, text in own.items() if (facts := fidelity.facts_in(text))}
        for name, own in texts.items()
    }
