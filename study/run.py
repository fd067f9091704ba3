"""Runs one cell of the study, or several: `python -m study.run FOLDER --task=chains:8 --arm=tree`.

Each run is added to FOLDER/runs.csv, and one that is there already is not made again.
"""

import argparse
import itertools
import shutil
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

import cegrpo
from cegrpo.runtime.workdir import Workdir
from cegrpo.stages import splits
from cegrpo.stages.health import StageFailed
from study import design, records
from study.records import Run


def run_cell(folder: Path, name: str, arm: str, rate: float | None = None, seeds: Sequence[int] = ()) -> list[Run]:
    """Runs the seeds that count at the given rate, or else at the best one at which none collapses."""
    task, file = design.TASKS[name], folder / "runs.csv"
    sft = cegrpo.Experiment(task.preset, folder / f"sft-{name.replace(':', '')}")
    sft.sft()
    problems = {split: splits.read(sft.config.data[split], task.scored).problems for split in ("validation", "test")}

    def run(split: str, rate: float, seed: int) -> Run:
        for done in records.read(file) if file.exists() else ():
            if (done.task, done.arm, done.split, done.rate, done.seed) == (name, arm, split, rate, seed):
                return done
        workdir = folder / f"{name.replace(':', '')}-{arm}-{rate}-{seed}"
        experiment = cegrpo.Experiment(design.rl_config(task, str(sft.workdir), arm, rate, seed), workdir)
        made = Run(name, arm, split, rate, seed, *_train_and_score(experiment, problems[split]))
        records.append(file, made)
        shutil.rmtree(workdir)
        return made

    def runs_at(rate: float) -> list[Run]:
        return [run("test", rate, seed) for seed in seeds or task.seeds]

    unstable: set[float] = set()

    def validation_accuracy(rate: float) -> float:
        runs = [run("validation", rate, seed) for seed in task.tuning_seeds]
        unstable.update(one.rate for one in runs if one.collapsed)
        return statistics.fmean(one.accuracy for one in runs)

    if rate:
        return runs_at(rate)
    best = tuned(task.first_rates, validation_accuracy)
    return first_stable([best, *(r for r in reversed(design.RATES) if r < best and r not in unstable)], runs_at)


def first_stable(rates: Sequence[float], runs_at: Callable[[float], list[Run]]) -> list[Run]:
    """A few seeds of tuning can miss that a rate is too high, and one collapse would outweigh all other differences."""
    for rate in rates:
        runs = runs_at(rate)
        if not any(run.collapsed for run in runs):
            return runs
    raise ValueError(f"Some run collapses at each of the rates {rates}")


def tuned(first_rates: Sequence[float], accuracy_at: Callable[[float], float]) -> float:
    """The best rate, once both of its neighbours have been tried."""
    accuracies = {rate: accuracy_at(rate) for rate in first_rates}
    while True:
        best = max(accuracies, key=accuracies.__getitem__)
        place = design.RATES.index(best)
        if place in (0, len(design.RATES) - 1):
            raise ValueError(f"The best rate, {best}, is at an end of design.RATES: lengthen that")
        untried = [rate for rate in design.RATES[place - 1 : place + 2] if rate not in accuracies]
        if not untried:
            return best
        accuracies[untried[0]] = accuracy_at(untried[0])


def _train_and_score(
    experiment: cegrpo.Experiment, problems: Sequence[cegrpo.Problem]
) -> tuple[float, int, tuple[int, ...], tuple[float, ...]]:
    folder = Workdir(experiment.workdir)
    experiment.harvest()
    try:
        experiment.rl()
    except StageFailed as error:
        print(f"{experiment.workdir.name} scores 0: {error}", flush=True)
        accuracy = 0.0
    else:
        trees = experiment.sample(problems, 1, seed=experiment.config.seed)
        accuracy = statistics.fmean(bool(score and score.accurate) for score in (t.branches[0].score for t in trees))
    steps, harvested = folder.metrics(), folder.summary().get("harvest", {}).get("tokens", 0)
    tokens = itertools.accumulate((step["tokens/generated"] for step in steps), initial=harvested)
    curve = (round(100 * step["accuracy"], 1) for step in steps)
    return round(100 * accuracy, 2), sum(step["updates"] for step in steps), tuple(tokens), tuple(curve)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the SFT models and runs.csv")
    parser.add_argument("--task", nargs="+", choices=design.TASKS, default=design.DEPTHS, help="by default both depths")
    parser.add_argument("--arm", nargs="+", choices=design.ARMS, default=design.ARMS, help="by default all")
    parser.add_argument("--rate", type=float, help="in place of tuning")
    parser.add_argument("--seed", nargs="+", type=int, default=(), help="by default all that count")
    args = parser.parse_args()
    for task, arm in itertools.product(args.task, args.arm):
        runs = run_cell(args.folder.resolve(), task, arm, args.rate, args.seed)
        accuracy = statistics.fmean(run.accuracy for run in runs)
        print(f"{task}, {arm}: {accuracy:.1f}% over {len(runs)} seed(s), at a rate of {runs[0].rate}", flush=True)


if __name__ == "__main__":
    main()
