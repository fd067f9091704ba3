"""`cegrpo eval --benchmark`, with the playground's base model."""

import json

import pytest

from cegrpo.playground import facts
from in_process import command, refusal
from scripted import write_lines

pytestmark = pytest.mark.slow

TASK = """
import cegrpo

TASK = cegrpo.Task(instruction="Think.", tags=["step"], grade=lambda answer, problem: problem.metadata["steps"] > 0)
"""


def evaluation(run, *flags):
    config = ["--config=quickstart", "--config.response.max_tokens=8", "--config.sampler.slots=1"]
    config += ["--config.sandbox.workers=1"]
    return ["eval", f"--workdir={run}", *config, "--benchmark=playground:test", "--limit=1", *flags]


def responses(run, label, kind="responses"):
    return run / "benchmarks" / label / kind / "playground-test/000000.json"


def texts(file):
    return [response["text"] for row in json.loads(file.read_text()) for response in row["responses"]]


def rewrite(file, text):
    [row] = json.loads(file.read_text())
    row["responses"][0] |= {"text": text(row["id"]), "truncated": False}
    file.write_text(json.dumps([row]))


def test_eval_and_then_fidelity(tmp_path):
    run = tmp_path / "run"
    mine = write_lines(tmp_path / "mine.jsonl", [{"id": "long", "question": "why " * 99, "answer": 1}])
    assert "does not exist" in refusal(*evaluation(run, f"--benchmark={tmp_path}/absent.jsonl"))
    assert not (run / "config.json").exists()

    report = command(*evaluation(run, "--label=a", f"--benchmark={mine}"))
    assert [result["rows"] for result in report["benchmarks"].values()] == [1, 1]
    assert "prompt.max_tokens" in report["benchmarks"]["mine"]["unusable"][0]["reason"]
    assert 0 < report["benchmarks"]["playground-test"]["tokens"] <= 8
    assert {*report["settings"]} == {
        *("model", "stage", "step", "weights", "dtype", "plain", "instruction", "input", "samples", "temperature"),
        *("top_k", "top_p", "seed", "limit", "first_stage"),
        *("model.max_image_tokens", "prompt.max_tokens", "response.max_tokens"),
    }
    changed = evaluation(run, "--label=a", "--config.response.max_tokens=9")
    assert "response.max_tokens was 8 and is now 9" in refusal(*changed)

    rewrite(responses(run, "a"), lambda id: f"<perception>{facts.code('test', id)}</perception>")
    measured = command("fidelity", run)["benchmarks"]
    assert measured["playground-test"]["recall"]["value"] == 1 and measured["mine"]["recall"] is None


def test_the_flags_reach_the_sampler_and_the_prompt(tmp_path):
    def sampled(label, *flags):
        command(*evaluation(tmp_path, f"--label={label}", *flags))
        return texts(responses(tmp_path, label))

    greedy, hot = sampled("greedy"), ("--samples=2", "--temperature=9")
    assert len({*sampled("hot", *hot), *greedy}) == 3
    assert sampled("k", *hot, "--top_k=1") == sampled("p", *hot, "--top_p=0.000001") == greedy * 2

    too_long = f"--plain={'why ' * 99}"
    report = command(*evaluation(tmp_path, "--label=plain", too_long))
    assert "prompt.max_tokens" in report["benchmarks"]["playground-test"]["unusable"][0]["reason"]
    command(*evaluation(tmp_path, "--label=own", "--input=own_code", too_long))
    assert texts(responses(tmp_path, "own", "drafts")) == greedy


def test_the_task_is_recorded_so_that_it_regrades_from_any_folder(tmp_path, monkeypatch):
    (tmp_path / "task.py").write_text(TASK)
    monkeypatch.chdir(tmp_path)
    assert command(*evaluation(tmp_path / "run", "--config.task=task.py:TASK", "--label=a"))["mean"]["value"] == 0
    rewrite(responses(tmp_path / "run", "a"), lambda id: "<answer>anything</answer>")
    monkeypatch.chdir(tmp_path / "run")
    assert command("regrade", ".")["mean"]["value"] == 1
