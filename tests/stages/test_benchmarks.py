"""`cegrpo eval --benchmark`, with the playground's base model."""

import json

import pytest

from cegrpo.playground import facts
from cegrpo.sampling.logits import SamplingParams
from cegrpo.stages import benchmarks
from cegrpo.types import Skipped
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


def test_the_flags_reach_the_sampler(tmp_path, monkeypatch):
    """Without sampling, as each kind of draw would be compiled."""

    def sample_all(env, policy, prompts, branches, params, seed, score):
        calls.append((branches, params, seed[0]))
        return [Skipped(prompt.problem.id, "not sampled") for prompt in prompts]

    calls = []
    monkeypatch.setattr(benchmarks, "sample_all", sample_all)
    flags = ("--samples=2", "--temperature=0.6", "--top_k=20", "--top_p=0.95", "--config.seed=7")
    assert command(*evaluation(tmp_path, *flags))["folder"].endswith("/base-t0.6x2-k20-p0.95-first1")
    assert calls == [(2, SamplingParams(8, 0.6, 20, 0.95), 7)]


def test_a_plain_instruction_is_in_the_prompt_but_not_in_that_of_the_drafts(tmp_path):
    too_long = f"--plain={'why ' * 99}"
    report = command(*evaluation(tmp_path, "--label=plain", too_long))
    assert "prompt.max_tokens" in report["benchmarks"]["playground-test"]["unusable"][0]["reason"]
    command(*evaluation(tmp_path, "--label=own", "--input=own_code", too_long))
    [draft] = json.loads(responses(tmp_path, "own", "drafts").read_text())
    assert draft["responses"][0]["tokens"] > 0


def test_the_task_is_recorded_so_that_it_regrades_from_any_folder(tmp_path, monkeypatch):
    (tmp_path / "task.py").write_text(TASK)
    monkeypatch.chdir(tmp_path)
    assert command(*evaluation(tmp_path / "run", "--config.task=task.py:TASK", "--label=a"))["mean"]["value"] == 0
    rewrite(responses(tmp_path / "run", "a"), lambda id: "<answer>anything</answer>")
    monkeypatch.chdir(tmp_path / "run")
    assert command("regrade", ".")["mean"]["value"] == 1
