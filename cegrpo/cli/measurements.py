"""The commands that read saved responses, and load no model: `regrade`, `compare` and `fidelity`."""

import argparse
import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cegrpo.cli.command import Commands, Output, add_command

if TYPE_CHECKING:
    from cegrpo.data.endpoint import Endpoint
    from cegrpo.evaluation.judges import Ask
    from cegrpo.evaluation.responses import Suite
    from cegrpo.evaluation.store import Store

ENDPOINT = "MODEL,URL[,KEY_VARIABLE]"
MOST_LISTED = 10
_FOLDER = "WORKDIR/benchmarks/LABEL, or WORKDIR if it has only one"


def add(commands: Commands) -> None:
    parser = add_command(commands, "regrade", "grade an evaluation's saved responses again", _regrade)
    parser.add_argument("folder", help=_FOLDER)
    parser.add_argument(
        "--judge", action="append", default=[], metavar=ENDPOINT, help="give it twice, or use the rules"
    )
    parser = add_command(commands, "compare", "compare two evaluations problem by problem", _compare)
    parser.add_argument("folders", nargs="+", metavar="folder", help=_FOLDER)
    parser = add_command(commands, "fidelity", "measure how well an evaluation's code redraws the diagrams", _fidelity)
    parser.add_argument("folder", help=_FOLDER)
    parser.add_argument("--judge", metavar=ENDPOINT, help="a vision model that scores each fact")
    parser.add_argument("--facts", type=Path, help="a file of each diagram's facts; by default the judge lists them")


def endpoint(text: str) -> "Endpoint":
    """A missing or malformed key is reported now, and not after hours of generation."""
    from cegrpo.data.endpoint import Endpoint, read_key

    read_key(parsed := Endpoint.parse(text))
    return parsed


def panel(flags: Sequence[str]) -> list["Endpoint"]:
    judges = [*map(endpoint, flags)]
    if judges and not len(judges) == len({(judge.model, judge.url) for judge in judges}) == 2:
        raise ValueError("grading takes two different judges, which must agree: give --judge once for each")
    return judges


@contextlib.contextmanager
def asking(store: "Store", endpoints: Sequence["Endpoint"]) -> Iterator[list["Ask"]]:
    """A function for each endpoint. Replies are cached in the evaluation's folder, or on this disk for a bucket."""
    if not endpoints:
        yield []
        return
    from cegrpo.data.cache import local_folder
    from cegrpo.data.endpoint import Client
    from cegrpo.evaluation.judges import CONCURRENCY

    def ask(client: Client, text: str, images: Sequence[Path | bytes], attempt: int) -> str:
        reply = client.ask(text, images, attempt=attempt)
        return "" if reply.truncated else reply.text

    cache = local_folder("replies", store.path) if "://" in store.path else Path(store.path)
    with contextlib.ExitStack() as stack:
        yield [functools.partial(ask, stack.enter_context(Client(each, cache, CONCURRENCY))) for each in endpoints]


def graded(store: "Store", judges: Sequence["Endpoint"]) -> Output:
    from cegrpo.evaluation import pages, summary

    with asking(store, judges) as asks:
        report = summary.report(store, asks, [judge.model for judge in judges])
    store.publish("report", report, pages.evaluation(report))
    return report, pages.evaluation(report, MOST_LISTED)


def playground_split(source: str) -> str:
    """The split that a source names, or "" if it is not the playground."""
    return source.removeprefix("playground:") if source.startswith("playground:") else ""


def read_suite(name: str, source: str, limit: int | None) -> "Suite":
    from cegrpo import splits
    from cegrpo.data import benchmarks, mixes, prepared_store, sources
    from cegrpo.data.problem import DataError
    from cegrpo.evaluation.responses import Suite

    if place := mixes.place_of(source):
        source = mixes.SCHEME + prepared_store.locate(place)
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
    if len(args.folders) != 2:
        raise ValueError(f"compare takes two folders, not {len(args.folders)}")
    from cegrpo.evaluation import comparison, pages
    from cegrpo.evaluation.store import Store

    report = comparison.compare(*map(Store.find, args.folders))
    return report, pages.comparison(report)


def _fidelity(args: argparse.Namespace) -> Output:
    if args.facts and not args.judge:
        raise ValueError("--facts needs a --judge to score them")
    from cegrpo.evaluation import fidelity, pages, summary
    from cegrpo.evaluation.store import Store
    from cegrpo.playground import facts as playground
    from cegrpo.reward.sandbox import Sandbox

    store, judges = Store.find(args.folder), [endpoint(args.judge)] if args.judge else []
    manifest, (benchmarks, unfinished) = store.manifest(), summary.finished(store)
    if manifest["settings"]["plain"]:
        raise ValueError(f"{store.path} was made with --plain, so its responses have no perception code")
    ids = {name: [row.id for row in rows] for name, rows in benchmarks.items()}
    results = {}
    with Sandbox(**manifest["sandbox"]) as sandbox, asking(store, judges) as asks:
        facts = _facts(store, ids, args.facts, asks[0]) if asks else {}
        for name, rows in benchmarks.items():
            recall: fidelity.Recall | None = None
            known, scored_by = None, None
            if asks:
                recall, known, scored_by = fidelity.judged(asks[0], facts[name]), {*facts[name]}, judges[0].model
            elif split := playground_split(manifest["benchmarks"][name]["source"]):
                recall, known, scored_by = functools.partial(playground.recall, split), {*ids[name]}, "exactly"
            redrawn = fidelity.redraw(rows, manifest["settings"]["samples"], sandbox.draw_all, recall)
            results[name] = {"scored_by": scored_by} | fidelity.summarize(redrawn, known)
    report = {"folder": store.path, "benchmarks": results, "unfinished": unfinished}
    store.publish("fidelity", report, pages.fidelity(report))
    return report, pages.fidelity(report, MOST_LISTED)


def _facts(store: "Store", ids: dict[str, list[str]], file: Path | None, ask: "Ask") -> dict[str, dict[str, Any]]:
    """By benchmark and id, the facts of each diagram that has any."""
    from cegrpo.evaluation import fidelity, inputs, responses

    if file:
        texts = inputs.read_texts(file.expanduser(), ids)
    else:
        manifest = store.manifest()
        suites = [
            read_suite(name, manifest["benchmarks"][name]["source"], manifest["settings"]["limit"]) for name in ids
        ]
        for suite in suites:
            if responses.digest(suite) != manifest["benchmarks"][suite.name]["digest"]:
                raise ValueError(f"{suite.source} has changed since it was evaluated: restore it, or pass --facts")
        texts = inputs.kept(store, "facts.json", suites, functools.partial(fidelity.list_facts, ask))
    return {
        name: {id: facts for id, text in own.items() if (facts := fidelity.facts_in(text))}
        for name, own in texts.items()
    }
