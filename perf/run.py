"""Times cegrpo and its peers in turn, on the same weights and tokens. docs/results.md explains each case."""

import argparse
import dataclasses
import json
import shutil
import signal
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from perf import cases, processes, tables
from perf.cases import Case, Job
from perf.timing import Result


def parse() -> argparse.Namespace:
    names, peers = [case.name for case in cases.CPU], sorted({peer for case in cases.CPU for peer in case.peers})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON, and the tables on stderr")
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="these cases")
    parser.add_argument("--peers", nargs="*", choices=[*peers, "vllm"], help="these peers; with no name, only our side")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs after the warm-up (default: 3)")
    parser.add_argument("--peer-python", metavar="PATH", help="an interpreter that has perf/peers.txt installed")
    parser.add_argument("--vllm-python", metavar="PATH", help="an interpreter that has vLLM, which is then a peer too")
    parser.add_argument("--minutes", type=float, default=15, help="the limit for one side of a case (default: 15)")
    parser.add_argument("--tiny", action="store_true", help="try the same code at a tiny size")
    args = parser.parse_args()
    if args.repeats < 1 or args.minutes <= 0:
        parser.error("--repeats must be 1 or more, and --minutes above 0")
    if "vllm" in (args.peers or ()) and not args.vllm_python:
        parser.error("vLLM is not installed for you: name an interpreter that has it with --vllm-python")
    for python in (args.peer_python, args.vllm_python):
        if python and not shutil.which(python):
            parser.error(f"there is no interpreter {python}")
    return args


def chosen(case: Case, args: argparse.Namespace) -> Case:
    """The case as the flags ask for it. Its target holds only against all of its own peers."""
    peers = case.peers
    if args.vllm_python and case.work == "sample":
        peers = ("vllm", *peers)
    if args.peers is not None:
        peers = tuple(peer for peer in peers if peer in args.peers)
    case = dataclasses.replace(case, peers=peers, target=case.target if set(case.peers) <= set(peers) else None)
    return cases.tiny(case) if args.tiny else case


def interpreter(side: str, args: argparse.Namespace) -> str:
    if side in ("ours", "interpreters"):
        return sys.executable
    if side == "vllm":
        return args.vllm_python
    return args.peer_python or processes.peer_python()


def compare(case: Case, pythons: dict[str, str], args: argparse.Namespace, folder: str) -> dict[str, Result]:
    """Each side runs alone, in a process of its own."""
    sides: dict[str, Result] = {}
    for side in ("ours", *case.peers):
        earlier = [tables.median(result) for peer, result in sides.items() if peer != "ours" and "seconds" in result]
        job = Job(case, folder, args.repeats, to_beat=min(earlier, default=None))
        (result,) = processes.results(pythons[side], side, [job], 60 * args.minutes)
        print(f"{case.name}, {side}: {result.get('error') or json.dumps(tables.summary(result))}", file=sys.stderr)
        sides[side] = result
        if "error" in sides["ours"]:  # The peers need the files that it writes.
            break
    return sides


def main() -> int:
    args = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the running process is killed too.
    wanted = [chosen(case, args) for case in cases.CPU if case.name in args.only]
    pythons = {side: interpreter(side, args) for case in wanted for side in ("ours", *case.peers)}
    for case in wanted:
        if case.model in cases.PUBLISHED:
            processes.download(cases.PUBLISHED[case.model])
    with tempfile.TemporaryDirectory() as folder:
        machine = compare(cases.MACHINE, pythons, args, folder)["ours"]
        results = {case: compare(case, pythons, args, folder) for case in wanted}

    report = tables.report(results, machine)
    print(tables.markdown(results, machine), *report["faults"], sep="\n\n", file=sys.stderr if args.json else None)
    if args.json:
        print(json.dumps(report, indent=2))
    return bool(report["faults"])


if __name__ == "__main__":
    sys.exit(main())
