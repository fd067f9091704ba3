"""Runs `cegrpo selftest` and a model's timings on a GPU within ten minutes, with random weights and no network.

Each part has a process and a deadline of its own. One that hangs is killed and named, with its stacks, and the rest go
on. Flags such as --config.model.attention=flash are passed to the self-test.
"""

import argparse
import dataclasses
import functools
import json
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from perf import cases, processes, tables
from perf.cases import Case, Job
from perf.timing import Result


@dataclasses.dataclass(frozen=True)
class Part:
    """`run` takes the seconds that it may use. `share` of the whole time, over all parts' shares, is kept for it."""

    name: str
    share: float
    run: Callable[[float], Result]


def in_turn(parts: Sequence[Part], seconds: float) -> Iterator[tuple[str, Result]]:
    """Each part may use all the time that is left, less what is kept for those after it."""
    end, unit = time.monotonic() + seconds, seconds / sum(part.share for part in parts)
    for index, part in enumerate(parts):
        kept = unit * sum(later.share for later in parts[index + 1 :])
        allowed = max(end - time.monotonic() - kept, 0)
        print(f"{part.name}: starting, with {allowed:.0f} s", file=sys.stderr)
        yield part.name, part.run(allowed)


def side(python: str, name: str, job: Job, seconds: float) -> Result:
    (result,) = processes.results(python, name, [job], seconds)
    return result


def selftest(weights: Job, flags: Sequence[str], seconds: float) -> Result:
    """With the `colab` preset, whose adapters let it fit any GPU. The random model has no tokens for it to learn."""
    command = [sys.executable, "-m", "cegrpo", "selftest", "--json", f"--workdir={weights.file('selftest')}"]
    config = ["--config=colab", f"--config.model.source={weights.model}", "--config.lora.tokens=()", *flags]
    ended = processes.run([*command, *config], seconds)
    return {"error": ended.error} if ended.fault else json.loads(ended.output)


def plan(timings: Sequence[Case], args: argparse.Namespace, folder: str) -> list[Part]:
    """A peer comes after our side, which writes its inputs. The shares are rough seconds."""
    ours = functools.partial(side, sys.executable, "ours")
    weights = Job(dataclasses.replace(timings[0], name="weights", work="weights"), str(Path(folder, "stored")))
    Path(weights.folder).mkdir()
    parts = [
        Part("machine", 30, functools.partial(ours, Job(cases.MACHINE, folder))),
        Part("weights", 60, functools.partial(ours, weights)),
        Part("selftest", 170, functools.partial(selftest, weights, args.config_flags)),
    ]
    jobs = [Job(case, folder, args.repeats, stored=False) for case in timings]
    parts += [Part(f"{job.case.name}, ours", 70, functools.partial(ours, job)) for job in jobs]
    for job in jobs:
        for peer in job.case.peers:
            parts.append(Part(f"{job.case.name}, {peer}", 30, functools.partial(side, args.peer_python, peer, job)))
    return parts


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--json", action="store_true", help="print JSON, and the tables on stderr")
    parser.add_argument("--model", choices=["2B", "8B"], default="2B", help="the size of Qwen3-VL (default: 2B)")
    parser.add_argument("--minutes", type=float, default=9.5, help="for all parts together (default: 9.5)")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs after the warm-up (default: 3)")
    parser.add_argument("--peer-python", metavar="PATH", help="an interpreter that has torch for CUDA and transformers")
    parser.add_argument("--tiny", action="store_true", help="try the same code on a tiny model, on any device")
    args, flags = parser.parse_known_args()
    args.config_flags = flags
    if unknown := [flag for flag in flags if not flag.startswith("--config.")]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if args.repeats < 1 or args.minutes <= 0:
        parser.error("--repeats must be 1 or more, and --minutes above 0")
    if args.peer_python and not shutil.which(args.peer_python):
        parser.error(f"there is no interpreter {args.peer_python}")
    return args


def main() -> int:
    args = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the running process is killed too.
    timings = [cases.on_gpu(case, args.model) for case in (cases.BRANCH, cases.PLAIN, cases.UPDATE)]
    if args.tiny:
        timings = [cases.tiny(case) for case in timings]
    if not args.peer_python:
        print("Timing our side alone. To time transformers too, pass --peer-python.", file=sys.stderr)
        timings = [dataclasses.replace(case, peers=()) for case in timings]

    found: dict[str, Result] = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, result in in_turn(plan(timings, args, folder), 60 * args.minutes):
            print(f"{name}: {result.get('error') or json.dumps(tables.summary(result))}", file=sys.stderr)
            found[name] = result
            if name == "machine" and result.get("device") == "cpu" and not args.tiny:
                raise SystemExit('JAX found no GPU. Install it with `pip install "jax[cuda13]"`, or pass --tiny.')

    results = {case: {name: found[f"{case.name}, {name}"] for name in ("ours", *case.peers)} for case in timings}
    report = tables.report(results, found["machine"])
    report["selftest"] = found["selftest"]
    for name in ("machine", "weights", "selftest"):
        if "error" in found[name]:
            report["faults"].append(f"{name} failed: {tables.last_line(found[name]['error'])}")
    checks = [f"- `{check['name']}` passed: {check['detail']}" for check in found["selftest"].get("checks", ())]
    text = ["\n".join(checks), tables.markdown(results, found["machine"]), *report["faults"]]
    print("\n\n".join(filter(None, text)), file=sys.stderr if args.json else None)
    if args.json:
        print(json.dumps(report, indent=2))
    return bool(report["faults"])


if __name__ == "__main__":
    sys.exit(main())
