"""A trace or a tree as HTML, for the report's page and for notebooks. It needs no script, and has no ids."""

import base64
import dataclasses
import importlib.resources
import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from cegrpo.data.images import open_image
from cegrpo.report import figures
from cegrpo.report.blocks import blocks
from cegrpo.report.figures import Figure
from cegrpo.rollout import dump
from cegrpo.rollout.dump import Record
from cegrpo.tasks.geometry.trace import EVENT_KINDS
from cegrpo.tasks.sandbox import Sandbox
from cegrpo.types import Score

COLOURS = 6  # tree.css has the classes c0 to c5.


def asset(name: str) -> str:
    return importlib.resources.files("cegrpo.report").joinpath(name).read_text(encoding="utf-8")


# All that is put in a template is escaped.
TEMPLATES = jinja2.Environment(
    loader=jinja2.FunctionLoader(asset),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters["webp"] = lambda data: f"data:image/webp;base64,{base64.b64encode(data).decode()}"


def trace(
    response: str,
    *,
    events: Sequence[Record] = (),
    score: Score | None = None,
    image: Path | bytes | None = None,
    question: str = "",
    choices: Sequence[str] | None = None,
    reference: str = "",
    reward: float | None = None,
    sandbox: Sandbox | None = None,
) -> str:
    """Any response, valid or not. `events`, from `records.events`, give the entropies; a `sandbox` draws its figure."""
    branch: Record = {"response": response, "events": events, "score": score and dataclasses.asdict(score)}
    branch |= {"reward": score.total if score and reward is None else reward}
    branch |= {"advantage": None, "tokens": None, "truncated": False}
    problem = {"problem": "", "question": question, "choices": choices, "reference": reference}
    return tree(problem | {"fork": 0, "outcome_changed": False, "branches": [branch]}, image=image, sandbox=sandbox)


def tree(record: Record, *, image: Path | bytes | None = None, sandbox: Sandbox | None = None) -> str:
    """A record of `records.record` or `records.load`, with its style. Without a `sandbox`, no code runs."""
    drawn = figures.draw(record["branches"], sandbox) if sandbox else {}
    body = article(record, dump.thumbnail(open_image(image)) if image else None, drawn, colours([record]))
    # The other classes keep a notebook's MathJax from reading the model's text as TeX.
    return f'<div class="cegrpo tex2jax_ignore mathjax_ignore"><style>{asset("tree.css")}</style>{body}</div>'


def colours(trees: Iterable[Record]) -> dict[str, str]:
    """A class for each kind of event. Geometry's are always the same, and another task's take theirs in order."""
    kinds = {event["kind"] for tree in trees for branch in tree["branches"] for event in branch["events"]}
    names = EVENT_KINDS if kinds <= {*EVENT_KINDS} else sorted(kinds)
    return {kind: f"c{index % COLOURS}" for index, kind in enumerate(names)}


def article(record: Record, diagram: bytes | None, drawn: Mapping[str, Figure], classes: Mapping[str, str]) -> Markup:
    """One tree, without its style. `drawn` has the figures by response."""
    fork, branches = record["fork"], list[dict[str, Any]]()
    pictures: dict[bytes | str, list[int]] = {}
    for number, branch in enumerate(record["branches"], 1):
        if figure := drawn.get(branch["response"]):
            pictures.setdefault(figure.picture, []).append(number)
        whole = blocks(branch["response"], branch["events"], figure.faults if figure else {}, fork)
        before = sum(block.end <= fork for block in whole) if fork else 0
        cited = {line for block in whole for line in block.cites}
        acts = any(block.kind in EVENT_KINDS[1:] for block in whole)
        branches.append(branch | {"prefix": whole[:before], "own": whole[before:], "cited": cited, "acts": acts})
    # An invalid branch has no events, and so no entropies for the prefix either.
    prefix = max(branches, key=lambda branch: bool(branch["events"]))["prefix"]
    shown = [*prefix, *(block for branch in branches for block in branch["own"])]
    side_by_side = itertools.zip_longest(*(branch["own"] for branch in branches))
    return Markup(
        TEMPLATES.get_template("tree.html").render(
            tree=record,
            diagram=diagram,
            pictures=pictures,
            prefix=prefix,
            branches=branches,
            agreed=next((index for index, row in enumerate(side_by_side) if len({*row}) > 1), None),
            cited={line for branch in branches for line in branch["cited"]},
            top=max((block.entropy or 0 for block in shown), default=0) or 1,
            classes=classes,
        )
    )
