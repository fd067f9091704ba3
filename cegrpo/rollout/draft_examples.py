"""The responses that a run's drafts start from: some of its SFT traces, kept in its folder for a resume."""

import json
from collections.abc import Sequence

import numpy as np

from cegrpo.runtime import files
from cegrpo.sampling.drafts import NgramTable
from cegrpo.types import Problem
from flaxvlm.tokenizer import Tokenizer

FILE, FORMAT = "draft_examples.json", 1
MOST_TOKENS = 1 << 17


def dumps(problems: Sequence[Problem], tokenizer: Tokenizer) -> str:
    """The token ids of traces drawn at random, until there are MOST_TOKENS."""
    responses, tokens = [], 0
    for index in np.random.default_rng(0).permutation(len(problems)).tolist():
        responses.append(tokenizer.encode_response(problems[index].trace or "").tolist())
        tokens += len(responses[-1])
        if tokens >= MOST_TOKENS:
            break
    return json.dumps({"format": FORMAT, "responses": responses}, separators=(",", ":"))


def ngram_table(stored: dict, response_tokens: int) -> NgramTable:
    """`stored` is empty for a run with no SFT."""
    table = NgramTable(response_tokens)
    if stored:
        files.require_format(stored.get("format"), FORMAT, FILE)
        table.add(stored["responses"])
    return table
