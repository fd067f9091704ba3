import pytest

from cegrpo.tasks.geometry.trace import render
from in_process import command, printed, refusal
from scripted import Script, evaluate, write_lines


def geometry(events, answer):
    return render(["x"], "Go.", [("reference", "1: x")] * events, answer)


def in_steps(events, answer):
    return "<step>x</step>" * events + f"<answer>{answer}</answer>"


@pytest.mark.parametrize("respond", [geometry, in_steps])
def test_margin_against_event_count_over_benchmarks(tmp_path, respond):
    """Benchmark n has n + 2 events a response. Of its four problems SFT gets 1 right, the first 4 - n, the second 4."""
    (tmp_path / "task.py").write_text("import cegrpo\nTASK = cegrpo.Task(instruction='', tags=['step'])")
    task = f"{tmp_path}/task.py:TASK" if respond is in_steps else ""
    rows = [[{"id": i, "question": f"{n} {i}", "answer": 1} for i in range(4)] for n in range(3)]
    sources = [write_lines(tmp_path / f"b{n}.jsonl", own) for n, own in enumerate(rows)]
    for name, right in {"sft": [1, 1, 1], "grpo": [4, 3, 2], "ce": [4, 4, 4]}.items():

        def say(problem, draw, right=right):
            n, index = map(int, problem.question.split())
            return respond(n + 2, "1" if index < right[n] else "2")

        evaluate(tmp_path / name, Script(say), *sources, task=task)
    compare = ("compare", tmp_path / "grpo", tmp_path / "ce")
    report = command(*compare, f"--sft={tmp_path / 'sft'}")
    study = report.pop("events")
    assert report == command(*compare)
    assert [point["events"] for point in study["benchmarks"].values()] == [2, 3, 4]
    slopes = {change: trend["slope"] for change, trend in study["trends"].items()}
    assert slopes == pytest.approx({"margin": 0.25, "first_gain": -0.25, "second_gain": 0})
    assert "+25.00 | +1.000" in " ".join(printed(*compare, f"--sft={tmp_path / 'sft'}").split())

    evaluate(tmp_path / "eventless", Script(), *sources, task=task)
    assert "with valid responses" in refusal(*compare, f"--sft={tmp_path / 'eventless'}")
