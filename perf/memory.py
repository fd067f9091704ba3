"""Watches memory over many RL steps on the playground, and times `cegrpo --help`."""

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import jax
import numpy as np
import psutil

import cegrpo
from cegrpo.runtime import startup
from perf import tables
from perf.timing import timed

GROUPS, BRANCHES = 2, 4
COLUMNS = ("Resident MB", "Sandbox workers' MB", "Device arrays", "Their MB")

_readings: list[tuple[float, ...]] = []
_calls = itertools.count(1)


def reward(response: str, problem: Any, score: Any) -> float:
    """The built-in reward. It takes a reading at each step's last response."""
    if next(_calls) % (GROUPS * BRANCHES) == 0:
        own = psutil.Process()
        workers = sum(child.memory_info().rss for child in own.children())
        _readings.append((own.memory_info().rss / 1e6, workers / 1e6, len(jax.live_arrays()), live_bytes() / 1e6))
    return score.total


def live_bytes() -> int:
    return sum(array.nbytes for array in jax.live_arrays())


def watch(steps: int) -> np.ndarray:
    """A reading for each step of CE-GRPO, with its logs and checkpoints, after enough SFT for its code to run."""
    config = cegrpo.load_config("smoke")
    config.data.validation = ""
    config.harvest.update(problems=8, responses=BRANCHES)
    config.sampler.slots = GROUPS * BRANCHES
    config.rl.update(steps=steps, batch_size=GROUPS, group_size=BRANCHES, learning_rate=1e-5)
    config.reward.function = "__main__:reward"
    with tempfile.TemporaryDirectory() as folder:
        run = cegrpo.Experiment(config, folder)
        run.sft()
        run.harvest()
        _readings.clear()
        run.rl()
    if len(_readings) != steps:
        raise ValueError(f"{steps} steps gave {len(_readings)} readings")
    return np.array(_readings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="(default: 200)")
    steps = parser.parse_args().steps
    if steps < 4:
        parser.error("--steps must be 4 or more")
    command = [sys.executable, "-m", "cegrpo", "--help"]
    seconds = [timed(lambda: subprocess.run(command, check=True, capture_output=True))[0] for _ in range(5)]
    print(f"`cegrpo --help` takes {statistics.median(seconds):.2f} s, the median of 5.\n", flush=True)

    startup.keep_freed_memory()
    startup.set_environment()
    readings, warm = watch(steps), steps // 4
    shown = sorted({1, *(steps * quarter // 4 for quarter in (1, 2, 3, 4))})
    rows = [[str(step), *(f"{value:.0f}" for value in readings[step - 1])] for step in shown]
    slopes, _ = np.polyfit(np.arange(warm, steps), readings[warm:], 1)
    rows.append([f"Slope after step {warm}, per 100 steps", *(f"{100 * slope:+.1f}" for slope in slopes)])
    print(tables.table(["Step", *COLUMNS], rows))


if __name__ == "__main__":
    main()
