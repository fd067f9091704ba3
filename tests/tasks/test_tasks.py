import json
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import cegrpo
from cegrpo import Problem, Score, Task
from cegrpo.runtime.workdir import Workdir
from cegrpo.tasks import task
from cegrpo.tasks.weights import RewardWeights
from cegrpo.types import Span
from examples import TRACE

PROBLEM = Problem("p", None, "2+3", "5", metadata={"bonus": 0.25})
GOOD = "So <thought>add <b>é</b></thought>\n<action>2+3</action><answer>5</answer>\n"


def rules(**fields):
    return task.Rules(Task(**{"instruction": "Add.", "tags": ["thought", "action"]} | fields))


def scores(rules, *responses, **weights):
    with rules.scorer(RewardWeights(**weights), {"workers": -1}) as scorer:  # No sandbox could start with that.
        return [scorer.start(response, PROBLEM).result() for response in responses]


def test_events_and_spans_follow_the_tasks_tags():
    assert [(event.kind, event.body) for event in rules().events(GOOD)] == [
        ("thought", "add <b>é</b>"),
        ("action", "2+3"),
    ]
    pieces = [b"So", b" <th", b"ought>\xc3", b"\xa9</thought><", b"action>2</action>", b"<answer>5</answer>"]
    assert rules().spans(pieces) == [Span("thought", 1, 4), Span("action", 3, 5)]
    assert rules().spans(pieces[:-1]) == []
    assert (rules().kinds, rules().instruction) == (("thought", "action"), "Add.")


def test_the_default_task_is_geometry():
    task = task.load("")
    assert (task.events(TRACE), task.events(GOOD)) == (cegrpo.parse(TRACE).events, ())
    assert (task.kinds[0], task.instruction) == ("think", None)


@pytest.mark.parametrize(
    ("response", "rule"),
    [
        ("", "exactly one <answer>"),
        ("<think>a</think><answer>5</answer>", "at least one <thought> or <action>"),
        ("<thought>a<action>b</action></thought><answer>5</answer>", "nested"),
        ("<thought>a</action><answer>5</answer>", "balanced"),
        ("<answer>5</answer><thought>a</thought>", "come last"),
        (GOOD + "Done.", "come last"),
        (GOOD + "<answer>5</answer>", "exactly one <answer>"),
        (GOOD.replace(">5<", "> <"), "not be empty"),
    ],
)
def test_an_invalid_response_never_reaches_the_reward(response, rule):
    [score] = scores(rules(reward=lambda response, problem: 1 / 0), response, invalid=-2)
    assert (score.total, score.valid, rules().events(response)) == (-2, False, ())
    assert rule in score.error


def test_reward_and_grade_have_defaults_and_can_each_be_replaced():
    both = (GOOD, GOOD.replace(">5<", ">6<"))
    assert scores(rules(), *both, correct=2) == [Score(2, True, True), Score(0, True, False)]
    even = rules(grade=lambda answer, problem: int(answer) % 2 == 0)
    assert scores(even, *both) == [Score(0, True, False), Score(1, True, True)]
    paid = rules(reward=lambda response, problem: response.count("6") + problem.metadata["bonus"])
    assert scores(paid, *both) == [Score(0.25, True, True), Score(1.25, True, False)]


@pytest.mark.parametrize("reward", [None, float("nan"), "1"])
def test_a_reward_that_is_no_number_stops_the_run(reward):
    with pytest.raises(ValueError, match="for problem p, not a finite number"):
        scores(rules(reward=lambda response, problem: reward), GOOD)


def test_starting_a_score_does_not_wait_for_the_reward():
    go = threading.Event()
    with rules(reward=lambda response, problem: go.wait(60)).scorer(RewardWeights(), {}) as scorer:
        future = scorer.start(GOOD, PROBLEM)
        assert not future.done()
        go.set()
        assert future.result().total == 1


@pytest.mark.parametrize(
    "fields",
    [
        *({"tags": tags} for tags in ("step", [], ["<step>"], ["a", "a"], ["answer"], ["a b"], [1], {"a", "b"})),
        {"instruction": None},
        {"reward": lambda response, problem, score: 0},
        {"grade": "exact"},
    ],
)
def test_an_impossible_task_is_refused(fields):
    with pytest.raises((TypeError, ValueError), match=next(iter(fields)).rstrip("s")):
        rules(**fields)


def test_a_task_is_named_by_file_or_module(tmp_path, monkeypatch):
    file = tmp_path / "my_task.py"
    file.write_text("import cegrpo\nTASK = cegrpo.Task(instruction='', tags=['step'])")
    monkeypatch.syspath_prepend(tmp_path)
    assert task.load(f"{file}:TASK").kinds == task.load("my_task:TASK").kinds == ("step",)
    for name in (f"{file}:OTHER", f"{file}:cegrpo", str(file), f"{tmp_path}/absent.py:TASK", "my_task"):
        with pytest.raises(ValueError, match=r"must be FILE\.py:NAME or MODULE:NAME, a cegrpo\.Task"):
            task.load(name)


def test_the_example_in_the_docs_trains_on_its_own_tags(cli, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text(encoding="utf-8")
    [example] = [code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "cegrpo.Task" in code]
    monkeypatch.chdir(tmp_path)
    Path("sums.py").write_text(example + "\n\ndef more(response, problem, score):\n    return score.total + 10\n")
    subprocess.run([sys.executable, "sums.py"], check=True, timeout=120)
    settings = ["sandbox.cpu_seconds=1e-6", "reward.function=sums.py:more"]  # No sandbox could start in that time.
    cli("run", "--config=sums.py", "--workdir=run", *(f"--config.{setting}" for setting in settings))

    folder = Workdir("run")
    summary, steps = folder.summary(), [row for row in folder.metrics() if row["stage"] == "rl"]
    assert (summary["base"]["valid"], summary["base"]["reward"]) == (0, 9)
    assert summary["rl"]["valid"] > 0.5
    assert summary["harvest"]["prefixes"] >= 8
    assert all(prefix["ids"] for prefix in folder.read_json("prefixes.json")["prefixes"])
    assert set(summary["harvest"]["events"]) <= {"step", "check"}
    assert any("tied/prefix" in row for row in steps)
    assert any(row["grad_norm"] > 0 for row in steps)

    outcomes = [json.loads(line) for line in Path("run/eval/rl.jsonl").read_text().splitlines()]
    for outcome in (outcome for outcome in outcomes if outcome["valid"]):
        assert 0 <= outcome["reward"] - 10 - outcome["correct"] < 0.31
        assert outcome["events"] == len(re.findall("<step>|<check>", outcome["response"])) < outcome["tokens"]
