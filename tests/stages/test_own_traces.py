import dataclasses
import io
import json
import types

import numpy as np
import pytest
from PIL import Image

import cegrpo
from cegrpo.config.keys import defaults
from cegrpo.data import sources
from cegrpo.runtime import files
from cegrpo.runtime.errors import DataError
from cegrpo.stages import own_traces
from cegrpo.stages.splits import Split
from cegrpo.synthesis import folder
from cegrpo.tasks.scorer import Scorer
from cegrpo.types import NO_TRUNK, Completion, Group, Problem, Skipped, Turn
from commands import pod
from fake_gcs import BUCKET

TASK = cegrpo.Task(instruction="Add.", tags=["step"], grade=lambda answer, problem: answer == str(problem.answer))


def png(width):
    Image.new("RGB", (width, 2)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def problem(right_at, **changes):
    """The model gets it right at that attempt, counting from 0, and at no other."""
    return dataclasses.replace(Problem(f"p{right_at}", png(1), f"At {right_at}", "7"), **changes)


def response(attempt, answer):
    return f"<step>Attempt {attempt}</step><answer>{answer}</answer>"


class Model:
    """Stands for the weights and the sampler. `asked` has the attempt, number and id of each response."""

    def __init__(self, monkeypatch, out):
        self.out, self.asked, self.weights, self.chunks_left, self.config = out, [], "a", None, defaults()
        monkeypatch.setattr(own_traces, "sample_all", self.sample_all)
        monkeypatch.setattr(own_traces, "PROBLEMS_PER_SLOT", 2)

    def __call__(self, problems, attempts, skipped=()):
        setup = types.SimpleNamespace(config=self.config, dtype=np.dtype("float32"), instruction="Add.", system=None)
        setup.slots, setup.load_policy = 1, object
        setup.source = types.SimpleNamespace(digest=lambda: self.weights)
        env = types.SimpleNamespace(scorer=Scorer(None, task=TASK))
        return own_traces.run(setup, env, "source", Split(problems, list(skipped)), files.locate(self.out), attempts)

    def sample_all(self, env, policy, prompts, branches, params, seed, score, progress, numbers):
        if self.chunks_left == 0:
            raise KeyboardInterrupt
        self.chunks_left = self.chunks_left and self.chunks_left - 1
        self.asked += [(seed[-1], number, prompt.problem.id) for number, prompt in zip(numbers, prompts, strict=True)]
        return [self.group(prompt, seed[-1]) for prompt in prompts]

    def group(self, prompt, attempt):
        row = prompt.problem
        if row.id == "long":
            return Skipped(row.id, "too many tokens")
        text = response(attempt, row.answer if row.question.endswith(f"At {attempt}") else 8)
        return Group(prompt, [Completion(NO_TRUNK, *[np.zeros(10)] * 3, truncated=row.id == "cut")], [text], [], [])


@pytest.fixture
def model(monkeypatch, tmp_path):
    return Model(monkeypatch, tmp_path / "out")


def test_a_problem_is_sampled_until_a_response_passes(model):
    unasked = [problem(0, id="proof", answer=""), problem(0, id="open", answer=None)]
    rows = [problem(1), problem(0), problem(5), problem(0, id="cut"), problem(0, id="long"), *unasked]
    report = model(rows, attempts=3, skipped=[Skipped("line 9", "no question")])

    kept, _ = sources.read(str(model.out / "problems.jsonl"))
    assert [(row.id, row.trace) for row in kept] == [("p1", response(1, 7)), ("p0", response(0, 7))]
    assert [(attempt, number) for attempt, number, _ in model.asked] == [
        *((0, 0), (0, 1), (0, 2), (0, 3), (0, 4)),
        *((1, 0), (1, 2), (1, 3)),
        *((2, 2), (2, 3)),
    ]
    assert report["rejected"] == dict.fromkeys(("answer", "truncated", "prompt", "proof", "no reference", "source"), 1)
    assert report["tokens"] == report["tokens_this_run"] == {"model": {"output": 90}}
    assert json.loads((model.out / "report.json").read_text()) == report


@pytest.mark.parametrize("in_bucket", [False, True])
def test_a_stopped_or_lengthened_job_samples_nothing_twice(model, request, in_bucket):
    if in_bucket:
        request.getfixturevalue("store")
        model.out = f"gs://{BUCKET}/traces"
    rows = [problem(right_at) for right_at in (2, 0, 1, 3, 4)]
    model.chunks_left = 1
    with pytest.raises(KeyboardInterrupt):
        model(rows[:3], attempts=2)
    model.chunks_left = None
    assert model(rows[:3], attempts=2)["kept"] == 2
    report = model(rows, attempts=4)

    assert sorted(model.asked) == sorted(set(model.asked)) and len(model.asked) == 3 + 1 + 2 + 4 + 4
    assert (report["tokens"]["model"]["output"], report["tokens_this_run"]["model"]["output"]) == (140, 90)
    lines = files.read_json_lines(files.locate(model.out) / "problems.jsonl")
    assert [line["trace"] for line in lines] == [response(attempt, 7) for attempt in (2, 0, 1, 3)]
    assert files.read(files.locate(model.out) / lines[0]["image"]) == png(1)


def test_a_changed_prompt_is_sampled_again_and_a_corrected_reference_only_filtered_again(model):
    model([problem(1, id=id) for id in "abc"], attempts=1)
    changed = [problem(1, id="a", answer="8"), problem(1, id="b", image=png(2)), problem(1, id="c", system="Hi")]
    assert model(changed, attempts=1)["kept"] == 1
    assert [id for _, _, id in model.asked] == list("abcbc")


def test_another_model_or_other_settings_are_not_mixed_in(model):
    model.chunks_left, model.weights = 0, "mistaken"
    with pytest.raises(KeyboardInterrupt):
        model([problem(0)], attempts=1)
    model.chunks_left, model.weights = None, "a"
    model([problem(0)], attempts=1)  # The first attempt saved nothing, and so binds nothing.

    model.weights, model.config.rl.temperature = "b", 1.0
    with pytest.raises(DataError, match=r"weights was 'a' and is now 'b'; rl.temperature was 0.6 and is now 1.0"):
        model([problem(0), problem(1)], attempts=1)
    with pytest.raises(DataError, match="a model's own traces"), folder.claimed(files.locate(model.out), "source"):
        pass
    assert len(model.asked) == 1


def test_any_problem_comes_back_whole(model):
    turns = [Turn("user", "<image>Remember this."), Turn("assistant", "Yes.")]
    rows = [
        problem(0, id="chat", image=[png(1), png(2)], question="See <image>. At 0", system="Be brief.", turns=turns),
        problem(0, id="text", image=None, answer=[1, 2], metadata={"level": 3, "split": "test", "images": 1}),
    ]
    model(rows, attempts=1)
    found, skipped = sources.read(str(model.out / "problems.jsonl"))
    found = [dataclasses.replace(row, image=[image.read_bytes() for image in row.images]) for row in found]
    assert (found, skipped) == ([dataclasses.replace(row, trace=response(0, row.answer)) for row in rows], [])
    assert found[1].metadata == {"level": 3, "source_split": "test", "source_images": 1}


@pytest.mark.by_hand
def test_two_hosts_write_to_a_bucket_what_one_writes_to_a_disk(cli, smoke, store, tmp_path):
    cli("export", f"--workdir={smoke}", "--stage=sft", f"--out={tmp_path / 'model'}")
    command = ["data", "synthesize", "playground:rl", f"--model={tmp_path / 'model'}", "--config=smoke", "--attempts=3"]
    alone = cli(*command, "--limit=12", f"--out={tmp_path / 'alone'}")
    for limit in (5, 12):
        hosts = [cli.start(*command, f"--limit={limit}", f"--out=gs://{BUCKET}/t", **host) for host in pod(2, 1)]
        together, _ = (cli.finish(host) for host in hosts)

    assert 0 < together["tokens_this_run"]["model"]["output"] < together["tokens"]["model"]["output"]
    assert alone["kept"] and together["tokens"] == alone["tokens"]
    for name in ("problems.jsonl", "rejected.jsonl"):
        assert files.read(files.locate(f"gs://{BUCKET}/t") / name) == (tmp_path / "alone" / name).read_bytes()
