"""The events of a response that follows no protocol: its paragraphs, or its sentences."""

import itertools
import re

from cegrpo.tasks.tags import Event

STEP, ANSWER = KINDS = ("step", "answer")
ENOUGH_PARAGRAPHS = 3  # With fewer, no step lies between the opening and the answer.

# Code and displayed formulas are stepped over. The bound keeps the search linear where none is closed.
_BLOCK = r"(?P<block>```.{0,2000}?```|\$\$.{0,500}?\$\$|\\\[.{0,500}?\\\])"
_AT_TAGS = r"</think>|(?=<answer>)"
_PARAGRAPH_END = re.compile(rf"{_BLOCK}|{_AT_TAGS}|\n[ \t\r]*\n", re.DOTALL)
_SENTENCE_END = re.compile(rf"{_BLOCK}|{_AT_TAGS}|\n|[.!?](?= +[^\sa-z])|[。！？]", re.DOTALL)
# What shows that a line or a sentence but the first has begun. A tag or an item's number is neither.
# Each match is one character, and looks only back.
OPENING = r"(?<=[^\n>])\n|(?<=\w\w[.!?] )[^\sa-z]|[。！？]"
_TAG = re.compile(r"</?(?:think|answer)>")
_ITEM_NUMBER = re.compile(r"\W*(?:Step )?\d+\.\W*")


def freeform_events(response: str) -> tuple[Event, ...]:
    """Any steps, and then the answer. The first event begins the response, and a blank response has none.

    The answer runs to the end from the last `<answer>` or else box that follows any thinking, or is the last part.
    """
    if not response.strip():
        return ()
    starts = _starts(response, _PARAGRAPH_END)
    if len(starts) < ENOUGH_PARAGRAPHS:
        starts = _starts(response, _SENTENCE_END)
    events = []
    for start, end in itertools.pairwise([*starts, len(response)]):
        text = response[start:end].rstrip()
        kind = ANSWER if end == len(response) else STEP
        events.append(Event(kind, _TAG.sub("", text).strip(), start, start + len(text)))
    return tuple(events)


def _starts(response: str, part_end: re.Pattern[str]) -> list[int]:
    """Where each event begins. A part with no content, such as a lone tag, joins the next."""
    after_thinking = response.rfind("</think>") + 1
    answer_at = response.rfind("<answer>", after_thinking)
    if answer_at < 0:
        answer_at = response.rfind("\\boxed", after_thinking)
    ends = [match.end() for match in part_end.finditer(response) if not match["block"]]
    starts, waiting = [], None
    for start, end in itertools.pairwise([0, *ends, len(response)]):
        part = response[start:end]
        if waiting is None and part.strip():
            waiting = end - len(part.lstrip())
        has_answer = start <= answer_at < end
        if waiting is not None and (has_answer or _has_content(part, is_last=end == len(response))):
            starts.append(waiting)
            waiting = None
        if has_answer:
            break
    return [0, *starts[1:]]


def _has_content(part: str, is_last: bool) -> bool:
    """A number with a full stop numbers an item, unless nothing follows it."""
    text = _TAG.sub("", part)
    return bool(re.search(r"\w", text)) and (is_last or not _ITEM_NUMBER.fullmatch(text))
