"""Reading and writing Code-CoT traces."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from cegrpo.tasks.tags import Event, ProtocolError, check_ending, tagged_blocks

ACTION_KINDS = ("reference", "auxiliary", "coordinate")
EVENT_KINDS = ("think", *ACTION_KINDS)
MIN_ACTIONS = 2

# No part of a tag can hold a "<", so one pass over the text finds them all.
_TAG = re.compile(r"</?(?:perception|think|answer)>|</action>|<action(?:\s[^<>]*)?>")
_ACTION_TAG = re.compile(r"""<action\s+type\s*=\s*(["'])(\w+)\1\s*>""")
_PLAN = re.compile(r"^[ \t]*PLAN:(.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Trace:
    """A response of valid structure. `perception` holds the program's lines without their numbers."""

    perception: tuple[str, ...]
    plan: str
    events: tuple[Event, ...]
    answer: str

    def __repr__(self) -> str:
        return f"<Trace: {len(self.perception)} lines of perception, {len(self.events)} events, answer {self.answer!r}>"

    @property
    def actions(self) -> tuple[Event, ...]:
        return tuple(event for event in self.events if event.kind in ACTION_KINDS)


def parse(response: str) -> Trace:
    """Reads a response in linear time, or raises a `ProtocolError` that names the first broken rule."""
    if not isinstance(response, str):
        raise TypeError(f"a response is a str, not {type(response).__name__}")
    blocks = [_with_code(response, block) for block in tagged_blocks(response, _TAG, _kind_of)]
    for kind in ("perception", "answer"):
        if sum(block.kind == kind for block in blocks) != 1:
            raise ProtocolError(f"there must be exactly one <{kind}>")
    perception, *events, answer = blocks
    if perception.kind != "perception" or response[: perception.start].strip():
        raise ProtocolError("<perception> must come first")
    check_ending(response, answer)
    trace = Trace(_unnumbered(perception.body), _plan(response, blocks), tuple(events), answer.body)
    if len(trace.actions) < MIN_ACTIONS:
        raise ProtocolError(f"there must be at least {MIN_ACTIONS} actions")
    return trace


def untagged_text(response: str, trace: Trace) -> list[str]:
    """The stretches of `response` that lie outside every block, the plan's line among them."""
    starts = [response.index("</perception>") + len("</perception>"), *(event.end for event in trace.events)]
    ends = [*(event.start for event in trace.events), response.index("<answer>")]
    return [response[start:end] for start, end in zip(starts, ends, strict=True)]


def number_lines(lines: Sequence[str]) -> list[str]:
    """Perception lines as a trace shows and cites them: `N: code`, from 1."""
    if isinstance(lines, str) or any("\n" in line for line in lines):
        raise ValueError("give the program as a sequence of single lines")
    return [f"{number}: {line}".rstrip() for number, line in enumerate(lines, 1)]


def render(perception: Sequence[str], plan: str, events: Sequence[tuple[str, str]], answer: str) -> str:
    """Writes a trace from its program's lines and its `(kind, body)` events, with each block on a new line."""
    lines = ["<perception>", *number_lines(perception), "</perception>", f"PLAN: {plan}"]
    for kind, body in events:
        if kind not in EVENT_KINDS:
            raise ValueError(f"unknown event kind {kind!r}; the kinds are {', '.join(EVENT_KINDS)}")
        lines += [f"<think>{body}</think>"] if kind == "think" else [f'<action type="{kind}">', body, "</action>"]
    return "\n".join([*lines, f"<answer>{answer}</answer>"])


def _kind_of(name: str, tag: str) -> str:
    if name != "action":
        return name
    match = _ACTION_TAG.fullmatch(tag)
    if match is None or match[2] not in ACTION_KINDS:
        raise ProtocolError(f"an action's type must be one of {', '.join(ACTION_KINDS)}")
    return match[2]


def _with_code(response: str, block: Event) -> Event:
    """An action's body loses the blank lines around it, and keeps its first line's indentation."""
    if block.kind not in ACTION_KINDS:
        return block
    body = response[response.index(">", block.start) + 1 : block.end - len("</action>")]
    first_character = len(body) - len(body.lstrip())
    return replace(block, body=body[body.rfind("\n", 0, first_character) + 1 :].rstrip())


def _unnumbered(program: str) -> tuple[str, ...]:
    lines = []
    for number, line in enumerate(program.split("\n") if program else [], 1):
        label, _, code = line.rstrip().partition(" ")
        if label != f"{number}:":
            raise ProtocolError(f'perception lines must be numbered from 1 as "N: code": line {number} is not')
        lines.append(code)
    return tuple(lines)


def _plan(response: str, blocks: Sequence[Event]) -> str:
    first, *later = (_PLAN.findall(response[before.end : after.start]) for before, after in pairwise(blocks))
    if len(first) != 1 or any(later):
        raise ProtocolError("there must be exactly one PLAN: line, between the perception and the first event")
    if not first[0].strip():
        raise ProtocolError("the PLAN: line must not be empty")
    return first[0].strip()
