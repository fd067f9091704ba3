"""Times cegrpo and its peers in turn, on the same weights and tokens. docs/speed.md explains each case."""

import argparse
import dataclasses
import itertools
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from perf import cases, processes, tables
from perf.cases import Case, Job
from perf.timing import Result

PEER_SECONDS = 40  # Of the time that is left, what our side leaves to the peer.


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON, and the tables on stderr")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these cases; with --gpu also 2B or 8B")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs after the warm-up (default: 3)")
    parser.add_argument("--gpu", action="store_true", help="the 2B and the 8B in bfloat16, against transformers")
    parser.add_argument("--peer-python", metavar="PATH", help="an interpreter that has the peers already")
    parser.add_argument("--minutes", type=float, default=120, help="give up on what is not done by then")
    parser.add_argument("--tiny", action="store_true", help="try the same code on a tiny model")
    args = parser.parse_args()
    known = cases.GPU if args.gpu else cases.CPU
    if unknown := set(args.only or ()) - {name for case in known for name in (case.name, case.model)}:
        parser.error(f"there is no case {min(unknown)}: choose from {', '.join(case.name for case in known)}")
    if args.repeats < 1:
        parser.error("--repeats must be 1 or more")
    args.cases = [case for case in known if not args.only or {case.name, case.model} & set(args.only)]
    return args


def compare(batches: Sequence[Sequence[Case]], args: argparse.Namespace, folder: str) -> dict[Case, dict[str, Result]]:
    """Each side runs each batch of cases in a process of its own."""
    found: dict[Case, dict[str, Result]] = {}
    installed = any(set(case.peers) - {"interpreters"} for batch in batches for case in batch)
    peer_python = args.peer_python or (processes.peer_python() if installed else sys.executable)
    deadline = time.monotonic() + 60 * args.minutes
    for batch in batches:
        for side in ("ours", *batch[-1].peers):
            jobs = []
            for case in batch:
                earlier = [r for peer, r in found.setdefault(case, {}).items() if peer != "ours" and "seconds" in r]
                to_beat = min(map(tables.median, earlier), default=None)
                if side == "ours" or side in case.peers:
                    jobs.append(Job(case, folder, args.repeats, stored=not args.gpu, to_beat=to_beat))
            python = sys.executable if side in ("ours", "interpreters") else peer_python
            left = deadline - time.monotonic() - PEER_SECONDS * (side == "ours")
            for job, result in zip(jobs, processes.results(python, side, jobs, left), strict=True):
                found[job.case][side] = result
                brief = {key: value for key, value in result.items() if key != "check"}
                print(f"{job.case.name}, {side}: {result.get('error') or json.dumps(brief)}", file=sys.stderr)
    return found


def main() -> int:
    args = parse()
    batches = [[case] for case in [cases.MACHINE, *args.cases]]
    if args.gpu:  # A model's cases share its weights.
        batches = [list(batch) for _, batch in itertools.groupby(args.cases, lambda case: case.model)]
        batches[0].insert(0, cases.MACHINE)
    if args.tiny:
        batches = [[cases.tiny(case) if case.peers else case for case in batch] for batch in batches]
    with tempfile.TemporaryDirectory() as folder:
        results = compare(batches, args, folder)

    machine = results.pop(cases.MACHINE)["ours"]
    faults = [f"{case.name}: {fault}" for case, sides in results.items() for fault in tables.faults(case, sides)]
    print(tables.markdown(results, machine), *faults, sep="\n\n", file=sys.stderr if args.json else sys.stdout)
    if args.json:
        report = {
            "ratios": {case.name: tables.ratio(case, sides) for case, sides in results.items()},
            "targets": {case.name: case.target for case in results},
            "shares": {case.name: tables.shares(sides["ours"], machine) for case, sides in results.items()},
            "machine": machine,
            "faults": faults,
            "cases": {
                case.name: {"shape": dataclasses.asdict(case)} | {side: _summary(r) for side, r in sides.items()}
                for case, sides in results.items()
            },
        }
        print(json.dumps(report, indent=2))
    return bool(faults)


def _summary(result: Result) -> Result:
    if "error" in result:
        return result
    spread = {"median": tables.median(result), "min": min(result["seconds"]), "max": max(result["seconds"])}
    return spread | {key: value for key, value in result.items() if key != "check"}


if __name__ == "__main__":
    sys.exit(main())
