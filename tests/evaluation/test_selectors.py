"""The study of selectors, around a scripted model whose tokens are bytes."""

import json
import re

import numpy as np
import pytest

from cegrpo.credit.selectors import Selection
from cegrpo.evaluation import selectors
from cegrpo.report import studies
from cegrpo.runtime.errors import DataError
from cegrpo.tasks.geometry.reward import GEOMETRY
from cegrpo.tasks.geometry.trace import render
from cegrpo.types import NO_TRUNK, Completion, Group, Problem, Score, Span
from written import pieces

EVENTS = [("reference", "1: x"), ("auxiliary", "y"), ("think", "a"), ("think", "b")]
TRACE = render(["x"], "Go.", EVENTS, "1").encode()
STARTS = [match.start() for match in re.finditer(b"<action|<think", TRACE)]


def sample(prompts, branches, part):
    """Only a fork at event 1 of problem 0, or at event 2 of any, changes the outcome, and only in its first branch.

    Problem 3 is invalid. Problem 0 is unsure of events 1 and 3, and the others of events 0 and 2.
    """
    groups = []
    for prompt in prompts:
        number, cut = int(prompt.problem.id), len(prompt.prefix)
        assert bytes(prompt.prefix) == TRACE[:cut] and prompt.problem.image
        entropies = np.zeros(len(TRACE))
        for event in (0, 2) if number else (1, 3):
            entropies[STARTS[event] + 1] = 1
        flips = cut == STARTS[2] or (number, cut) == (0, STARTS[1])
        right = [flips and branch == 0 for branch in range(branches)]
        scores = [Score(1.3 if correct else 0.3, valid=number != 3, correct=correct) for correct in right]
        completion = Completion(NO_TRUNK, np.array([*TRACE[cut:]]), -entropies[cut:], entropies[cut:], False)
        rewards = [score.total for score in scores]
        groups.append(Group(prompt, [completion] * branches, [TRACE.decode()] * branches, scores, rewards))
    return groups


def resample(*numbers):
    problems = [Problem(str(number), b"image", "?", "1") for number in numbers]
    return selectors.resample(sample, lambda ids: GEOMETRY.spans(pieces(ids)), problems, 4, Selection(1, 0), 0)


def test_the_figures_are_the_hand_worked_ones():
    traces = resample(0, 1, 2, 3)
    assert [trace.candidates["paper"] for trace in traces] == [[3, 1], [2, 0], [2, 0]]
    assert all(trace.candidates["structure"] == [2, 0] for trace in traces)
    assert all({*trace.forks} == set().union(*trace.candidates.values()) for trace in traces)
    study = selectors.summarize(traces, lambda id, response: {"0": 1, "1": 3, "2": "perception"}[id])
    paper, random = study["selectors"]["paper"], study["selectors"]["random"]
    by_chance = np.mean(
        [2 in t.candidates["random"] or (t.problem == "0" and 1 in t.candidates["random"]) for t in traces]
    )
    assert (paper["crit_at_2"]["value"], random["crit_at_2"]["value"]) == pytest.approx((1, by_chance))
    assert paper["over_random"]["value"] == pytest.approx(1 - by_chance)
    assert paper["reward_change"]["value"] == pytest.approx(3 * 0.25 / 6)
    tokens = sum(4 * (len(TRACE) - STARTS[event]) for event in (3, 1, 2, 0, 2, 0))
    assert paper["tokens_per_critical"]["value"] == pytest.approx(tokens / 3)
    assert study["faults"] == {"none": 0, "perception": 1, "event": 2, "answer": 0}
    aim = {name: rate["value"] for name, rate in paper["first_wrong_event"].items()}
    assert aim == {"first_at": 0, "first_near": 0.5, "either_near": 1}
    settings = {"stage": "sft", "step": 1, "problems": 4, "branches": 4}
    crit, wrong = studies.of_selectors(json.loads(json.dumps(study | settings)))
    assert crit.rows[0][1].startswith("100.00 (") and wrong.rows[0][2].startswith("50.00 (")


def test_without_an_oracle_or_without_a_valid_trace():
    study = selectors.summarize(resample(1)) | {"stage": "sft", "step": 1, "problems": 1, "branches": 4}
    assert [table.title for table in studies.of_selectors(study)] == ["Forks of the sft weights, step 1"]
    with pytest.raises(DataError, match="None of the 1 responses is valid"):
        resample(3)


def test_an_event_at_the_very_start_is_no_candidate():
    spans = [Span("think", 0, 9), Span("think", STARTS[2], STARTS[3])]
    (trace,) = selectors.resample(sample, lambda ids: spans, [Problem("1", b"image", "?", "1")], 4, Selection(), 0)
    assert [fork.tokens for fork in trace.forks.values()] == [4 * (len(TRACE) - STARTS[2])]
