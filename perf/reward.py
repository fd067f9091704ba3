"""Scoring forked groups: on the sandbox's workers, and with a new interpreter for each response."""

import itertools
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cegrpo
from cegrpo import Problem
from cegrpo.tasks.sandbox import Sandbox
from cegrpo.tasks.scorer import Scorer
from perf.cases import Job
from perf.timing import Result, measure, timed

WORKERS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

PERCEPTION = """\
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.patches import Arc, Circle
fig, ax = plt.subplots(figsize=(5, 5))
O = np.array([0.0, 0.0])
r = {radius}
def on_circle(degrees):
    angle = np.radians(degrees)
    return O + r * np.array([np.cos(angle), np.sin(angle)])
A = on_circle(180)
B = on_circle(0)
C = on_circle({angle})
D = on_circle(250)
E = np.array([C[0], 0.0])
P = np.array([r * 1.6, 0.0])
ax.add_patch(Circle(O, r, fill=False, color="black"))
ax.plot(*zip(A, B), "k-")
ax.plot(*zip(A, C), "k-")
ax.plot(*zip(B, C), "k-")
ax.plot(*zip(A, D), "k-")
ax.plot(*zip(B, D), "k-")
ax.plot(*zip(C, E), "k--")
ax.plot(*zip(B, P), "k-")
ax.plot(*zip(C, P), "k-")
points = dict(A=A, B=B, C=C, D=D, E=E, O=O, P=P)
for name, point in points.items():
    ax.plot(*point, "ko", markersize=3)
    ax.text(*(point * 1.08 + 0.1), name, fontsize=12)
side = 0.3
corner = [E + (side, 0), E + (side, side), E + (0, side)]
ax.plot(*zip(*corner), "k-", linewidth=0.8)
ax.add_patch(Arc(A, 2, 2, theta1=0, theta2={angle} / 2))
ax.text(*(A + (1.2, 0.2)), f"{{{angle} / 2:.0f}}°")
ax.text(*((A + D) / 2 - 0.4), "x")
ax.text(*((O + B) / 2 - (0, 0.5)), f"{{r:.1f}}")
ax.set_xlim(-r - 1, 2 * r)
ax.set_ylim(-r - 1, r + 1)
ax.set_aspect("equal")
ax.axis("off")
plt.show()"""

ENDING = """\
PLAN: Join the centre to the chord, then work in coordinates.
<action type="reference">
10: A = on_circle(180)
</action>
<think>AB is a diameter, so the angle at C is right.</think>
<action type="auxiliary">
M = A + {share} * (C - A)
ax.plot(*zip(O, M), "k--")
ax.text(*M, "M")
</action>
<action type="coordinate">
set_frame("O", x_axis="B")
m = ({share}, 0.5)
</action>
<think>The triangle AOM then gives the length.</think>
<answer>5</answer>"""

# Like the sandbox, it draws the figure, since some faults show only then.
INTERPRETER = """\
import sys
import matplotlib.pyplot as plt
exec(sys.stdin.read(), {"set_frame": lambda *points, **options: None})
plt.gcf().canvas.draw()"""


def responses(groups: int, branches: int, seed: int) -> list[str]:
    """A group shares its perception program, and each branch has actions of its own. No seed repeats another's."""
    rng, made = random.Random(seed), []
    for _ in range(groups):
        lines = PERCEPTION.format(radius=rng.uniform(3, 6), angle=rng.uniform(40, 80)).splitlines()
        numbered = "".join(f"{number}: {line}\n" for number, line in enumerate(lines, 1))
        made += [f"<perception>\n{numbered}</perception>\n{ENDING.format(share=rng.random())}" for _ in range(branches)]
    return made


def ours(job: Job) -> Result:
    case, seeds = job.case, itertools.count()
    start, sandbox = timed(lambda: Sandbox(WORKERS))

    def run() -> list[float]:
        items = [
            (response, Problem("p", None, "", "5")) for response in responses(case.groups, case.branches, next(seeds))
        ]
        return [score.action_rate * score.correct for score in Scorer(sandbox).score_all(items)]

    with sandbox:
        result, passed = measure(job, run)
    return result | {"compile_seconds": start, "check": passed}


def interpreters(job: Job) -> Result:
    case, seeds = job.case, itertools.count()

    def passes(response: str) -> float:
        trace = cegrpo.parse(response)
        code = "\n".join([*trace.perception, *(action.body for action in trace.actions if action.kind != "reference")])
        environment = os.environ | {"MPLBACKEND": "agg", "OPENBLAS_NUM_THREADS": "1"}
        command = [sys.executable, "-W", "ignore", "-c", INTERPRETER]
        subprocess.run(command, input=code.encode(), env=environment, check=True)
        return float(cegrpo.grade(trace.answer, "5"))

    with ThreadPoolExecutor(WORKERS) as pool:

        def run(groups: int = case.groups) -> list[float]:
            return list(pool.map(passes, responses(groups, case.branches, next(seeds))))

        result, passed = measure(job, run, warm_up=lambda: run(1))
    return result | {"check": passed}
