"""Reading and writing Code-CoT traces, and reading the responses of a task with tags of its own."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

ACTION_KINDS = ("reference", "auxiliary", "coordinate")
EVENT_KINDS = ("think", *ACTION_KINDS)
MIN_ACTIONS = 2

# No part of a tag can hold a "<", so one pass over the text finds them all.
_TAG = re.compile(r"</?(?:perception|think|answer)>|</action>|<action(?:\s[^<>]*)?>")
_ACTION_TAG = re.compile(r"""<action\s+type\s*=\s*(["'])(\w+)\1\s*>""")
_PLAN = re.compile(r"^[ \t]*PLAN:(.*)$", re.MULTILINE)


class ProtocolError(ValueError):
    """A response breaks a rule of the protocol. The message names the rule."""


@dataclass(frozen=True)
class Event:
    """A think or an action. `response[start:end]` is the whole block, with its tags."""

    kind: str
    body: str
    start: int
    end: int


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
    blocks = _blocks(response, _TAG, typed="action")
    for kind in ("perception", "answer"):
        if sum(block.kind == kind for block in blocks) != 1:
            raise ProtocolError(f"there must be exactly one <{kind}>")
    perception, *events, answer = blocks
    if perception.kind != "perception" or response[: perception.start].strip():
        raise ProtocolError("<perception> must come first")
    _check_ending(response, answer)
    trace = Trace(_unnumbered(perception.body), _plan(response, blocks), tuple(events), answer.body)
    if len(trace.actions) < MIN_ACTIONS:
        raise ProtocolError(f"there must be at least {MIN_ACTIONS} actions")
    return trace


def tagged_events(response: str, tags: Sequence[str]) -> tuple[Event, ...]:
    """The events of a response that has one or more blocks of `tags` and then an answer, or else a `ProtocolError`."""
    blocks = _blocks(response, re.compile(f"</?(?:{'|'.join(map(re.escape, tags))}|answer)>"))
    if sum(block.kind == "answer" for block in blocks) != 1:
        raise ProtocolError("there must be exactly one <answer>")
    *events, answer = blocks
    _check_ending(response, answer)
    if not events:
        raise ProtocolError(f"there must be at least one {' or '.join(f'<{tag}>' for tag in tags)}")
    return tuple(events)


def final_answer(response: str) -> str | None:
    """The text of the response's one non-empty `<answer>`, whatever the rest looks like; else None."""
    if response.count("<answer>") != 1 or response.count("</answer>") != 1:
        return None
    answer, closed, _ = response.partition("<answer>")[2].partition("</answer>")
    return (answer.strip() or None) if closed else None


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


def _check_ending(response: str, last: Event) -> None:
    if last.kind != "answer" or response[last.end :].strip():
        raise ProtocolError("<answer> must come last")
    if not last.body:
        raise ProtocolError("<answer> must not be empty")


def _blocks(response: str, tag: re.Pattern[str], typed: str | None = None) -> list[Event]:
    """Every tagged block in order, perception and answer included. The tag named `typed` has a type and holds code."""
    blocks = []
    tags = tag.finditer(response)
    for opening in tags:
        if opening[0].startswith("</"):
            raise ProtocolError(f"tags must be balanced: {opening[0]} closes nothing")
        name = opening[0][1:-1].split(maxsplit=1)[0]
        kind = _action_kind(opening[0]) if name == typed else name
        closing = next(tags, None)
        if closing is None:
            raise ProtocolError(f"tags must be balanced: <{name}> is never closed")
        if not closing[0].startswith("</"):
            raise ProtocolError(f"tags must not be nested: a tag opens inside <{name}>")
        if closing[0] != f"</{name}>":
            raise ProtocolError(f"tags must be balanced: {closing[0]} closes <{name}>")
        body = response[opening.end() : closing.start()]
        blocks.append(Event(kind, _trim_code(body) if name == typed else body.strip(), opening.start(), closing.end()))
    return blocks


def _action_kind(tag: str) -> str:
    match = _ACTION_TAG.fullmatch(tag)
    if match is None or match[2] not in ACTION_KINDS:
        raise ProtocolError(f"an action's type must be one of {', '.join(ACTION_KINDS)}")
    return match[2]


def _trim_code(body: str) -> str:
    """Drops the blank lines around code and keeps its first line's indentation."""
    first_character = len(body) - len(body.lstrip())
    return body[body.rfind("\n", 0, first_character) + 1 :].rstrip()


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
