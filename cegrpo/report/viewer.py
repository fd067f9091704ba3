"""Which of the saved trees a page shows, and their HTML. The page's size and the time to make it are bounded here."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Mapping, Sequence

import numpy as np
from markupsafe import Markup

from cegrpo.config.loading import from_dict
from cegrpo.report import figures, fragments
from cegrpo.rollout import dump
from cegrpo.rollout.dump import Record
from cegrpo.runtime.workdir import Workdir
from cegrpo.tasks.sandbox import Sandbox, SandboxError

log = logging.getLogger(__name__)

MAX_TREES = 48  # In all, however many runs there are.
MAX_TREES_OF_A_RUN = 32
MAX_CHARACTERS = 8_000_000
_OF_A_STEP = 4


@dataclasses.dataclass(frozen=True)
class Shown:
    run: str
    step: int
    tree: Record
    html: Markup


def shown(runs: Mapping[str, Workdir], sandbox: Sandbox | None = None) -> tuple[list[Shown], str]:
    """Trees of each run, by its name, from steps that are spread over it; and why they have no figures, if so."""
    share = min(max(MAX_TREES // max(len(runs), 1), 1), MAX_TREES_OF_A_RUN)
    chosen = [(name, *own) for name, folder in [*runs.items()][:MAX_TREES] for own in _choose(folder, share)]
    drawn, note = _figures([(runs[name], tree) for name, _, tree in chosen], sandbox)
    classes = fragments.colours(tree for _, _, tree in chosen)
    trees = [
        Shown(name, step, tree, fragments.article(tree, dump.diagram(runs[name], tree), drawn, classes))
        for name, step, tree in chosen
    ]
    while sum(len(tree.html) for tree in trees) > MAX_CHARACTERS:
        trees.remove(max(trees, key=lambda tree: len(tree.html)))
    return trees, note


def _choose(folder: Workdir, count: int) -> list[tuple[int, Record]]:
    """From the first step to the last, or from the middle one if there is room for one only."""
    if not (saved := dump.steps(folder)):
        return []
    wanted = min(max(count // _OF_A_STEP, min(count, 2)), len(saved))
    places = np.linspace(0, len(saved) - 1, wanted).round().astype(int) if wanted > 1 else [len(saved) // 2]
    chosen = []
    for step in (saved[place] for place in places):
        trees = sorted(dump.load(folder, step), key=lambda tree: (not tree["outcome_changed"], not tree["fork"]))
        chosen += [(step, tree) for tree in trees[: count // wanted]]
    return chosen


def _figures(trees: Sequence[tuple[Workdir, Record]], sandbox: Sandbox | None) -> tuple[dict[str, figures.Figure], str]:
    """Only geometry's responses are code. Isolation is required if any of their runs requires it."""
    configs = {folder: from_dict(folder.read_json("config.json", {})) for folder in dict(trees)}
    configs = {folder: config for folder, config in configs.items() if not config.task}
    # Every tree's first branch comes before any tree's second, so that a limit leaves each tree a figure.
    in_turn = itertools.zip_longest(*(tree["branches"] for folder, tree in trees if folder in configs))
    branches = [branch for row in in_turn for branch in row if branch]
    if not figures.traces(branches):
        return {}, ""
    isolated = any(config.sandbox.require_isolation for config in configs.values())
    limits = next(iter(configs.values())).sandbox.to_dict() | {"workers": 2, "require_isolation": isolated}
    try:
        with contextlib.nullcontext(sandbox) if sandbox else Sandbox(**limits) as running:
            return figures.draw(branches, running), ""
    except SandboxError as error:
        log.warning(note := f"The models' figures are not drawn: {error}")
        return {}, note
