"""The responses that a run's drafts start from: some of its SFT traces, kept in its folder for a resume."""

import json
from collections.abc import Iterable, Sequence

from cegrpo.data.problem import DataError, Problem
from flaxvlm.tokenizer import Tokenizer

FILE, FORMAT = "drafts.json", 1
MOST_TOKENS = 1 << 17


def dumps(problems: Sequence[Problem], tokenizer: Tokenizer, order: Iterable[int]) -> str:
    """The token ids of the traces, in the given order, until there are MOST_TOKENS."""
    responses, tokens = [], 0
    for index in order:
        responses.append(tokenizer.encode_response(problems[index].trace or "").tolist())
        tokens += len(responses[-1])
        if tokens >= MOST_TOKENS:
            break
    return json.dumps({"format": FORMAT, "responses": responses}, separators=(",", ":"))


def responses(stored: dict) -> list[list[int]]:
    """`stored` is empty for a run with no SFT."""
    if stored.get("format", FORMAT) != FORMAT:
        raise DataError(f"{FILE} has format {stored['format']}, and this cegrpo reads {FORMAT}: upgrade it")
    return stored.get("responses", [])
