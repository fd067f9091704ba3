"""`cegrpo eval`, `regrade` and `compare`, around a fake model."""

import json
import subprocess
import sys
import zlib

import pytest
from PIL import Image

from cegrpo.data import prepared_writer
from cegrpo.report import evaluations, markdown
from cegrpo.runtime.errors import DataError
from cegrpo.types import Problem, Skipped

VERSIONS = ("Text Dominant", "Text Lite", "Vision Intensive", "Vision Dominant", "Vision Only")


def right_if(holds):
    return lambda problem, draw: f"<answer>{problem.answer if holds(problem, draw) else 'no idea'}</answer>"


def asked(run):
    return [problem.id for call in run.calls for problem in call.problems]


def test_every_row_is_accounted_for(run, write_rows):
    rows = [{"id": n, "image": "a.png", "question": "?", "answer": 7} for n in range(6)]
    source = write_rows("set.jsonl", [*rows, rows[0] | {"id": "<b>|x", "image": "gone.png"}, rows[0]])
    replies = ["<answer>7</answer>", "<answer>7.0</answer>", "<answer>8</answer>", "7", "so...", Skipped("5", "long")]
    run.say = lambda problem, draw: replies[int(problem.id)]
    result = run.evaluate(f"--benchmark={source}")["benchmarks"]["set"]
    assert (result["rows"], result["accuracy"]["value"], result["closed_only"]["value"]) == (8, 2 / 8, 2 / 3)
    assert (result["unclosed"], result["truncated"]) == (2 / 5, 1 / 5)
    assert [row["id"] for row in result["unusable"]] == ["5", "<b>|x", "0"]
    page = run.folder.read_text("benchmarks/rl/report.md")
    assert r"\<b\>\|x" in page and "duplicate id" in page and "response.max_tokens" in page
    plain = run.evaluate(f"--benchmark={source}", "--plain")["benchmarks"]["set"]
    assert (plain["accuracy"]["value"], plain["unclosed"], run.calls[-1].instruction) == (3 / 8, 1 / 5, "")


def test_a_killed_evaluation_resumes_with_the_same_draws(new_run, quiz, cli):
    whole, killed = new_run("whole"), new_run("killed")
    flags = (quiz, "--samples=3", "--temperature=0.6")
    whole.say = lambda problem, draw: f"{draw} <answer>{zlib.crc32(repr(draw).encode()) % 10}</answer>"
    whole.evaluate(*flags)

    def dying(problem, draw):
        if problem.id == "7":
            raise KeyboardInterrupt
        return whole.say(problem, draw)

    killed.say = dying
    with pytest.raises(KeyboardInterrupt):
        killed.evaluate(*flags)
    assert "no finished benchmark" in cli("regrade", killed.folder.path)
    killed.say, killed.calls, killed.chunk_size = whole.say, [], 64
    killed.evaluate(*flags)
    assert asked(killed) == ["5", "6", "7", "8", "9", "10"]
    files = [f"benchmarks/rl-t0.6x3/responses/quiz/{start:06}.json" for start in (0, 4, 8)]
    assert [*map(killed.folder.read_json, files)] == [*map(whole.folder.read_json, files)]
    draws = {r["text"].partition(" <")[0] for f in files for row in whole.folder.read_json(f) for r in row["responses"]}
    assert len(draws) == 30


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda run, folder: setattr(run, "step", 40), "step was 30 and is now 40"),
        (lambda run, folder: run.weights.put(0, 1.0000001), "weights was"),
        (
            lambda run, folder: setattr(run.config.response, "max_tokens", 9),
            "response.max_tokens was 8192 and is now 9",
        ),
        (lambda run, folder: Image.new("RGB", (9, 9)).save(folder / "a.png"), "images of quiz have changed"),
    ],
)
def test_refuses_to_mix_responses(run, quiz, tmp_path, change, message):
    run.evaluate(quiz)
    before = run.folder.read_json("benchmarks/rl/evaluation.json")
    change(run, tmp_path)
    with pytest.raises(ValueError, match=message):
        run.evaluate(quiz)
    assert run.folder.read_json("benchmarks/rl/evaluation.json") == before
    assert run.evaluate(quiz, "--label=other")["mean"]["value"] == 1


def test_a_corrected_reference_and_a_new_benchmark_cost_only_what_is_new(run, quiz, write_rows, tmp_path):
    run.evaluate(quiz)
    file, run.calls = tmp_path / "quiz.jsonl", []
    file.write_text(file.read_text().replace('"answer": 3', '"answer": 33'))
    report = run.evaluate(quiz, f"--benchmark={write_rows('geoqa.jsonl', [{'id': 'n', 'question': '?', 'answer': 1}])}")
    assert asked(run) == ["n"]
    assert [*report["benchmarks"]] == ["quiz", "geoqa-file"] and "paper" not in run.page
    assert report["mean"]["value"] == pytest.approx((0.9 + 1) / 2)


def test_other_hosts_make_the_same_calls_and_write_nothing(new_run, quiz):
    leader, other, shared = new_run("leader"), new_run("other", writes=False), []
    leader.say = other.say = lambda problem, draw: "<perception>1: x</perception>" if problem.id > "3" else ""
    leader.from_leader = lambda function: shared.append(json.loads(json.dumps(function()))) or shared[-1]
    other.from_leader = lambda function: shared.pop(0)
    for run in leader, other:
        run.evaluate(quiz, "--input=own_code")
    assert other.calls == leader.calls and not other.folder.path.exists()


def test_pass_at_k(run, quiz):
    run.say = right_if(lambda problem, draw: int(problem.id) <= 5 and draw[-1] == 0)
    result = run.evaluate(quiz, "--samples=4", "--temperature=1")["benchmarks"]["quiz"]
    assert {k: figure["value"] for k, figure in result["pass_at"].items()} == {"1": 0.125, "2": 0.25, "4": 0.5}
    assert result["accuracy"]["value"] == 0.125 and run.calls[0].decoding.temperature == 1


def test_top_k_and_top_p_reach_the_sampler_and_bind_the_label(run, quiz):
    report = run.evaluate(quiz, "--temperature=0.6", "--top_k=20", "--top_p=0.95")
    assert {(call.decoding.top_k, call.decoding.top_p) for call in run.calls} == {(20, 0.95)}
    assert report["folder"].endswith("/rl-t0.6x1-k20-p0.95")
    with pytest.raises(ValueError, match="top_k was 20 and is now None"):
        run.evaluate(quiz, "--temperature=0.6", "--label=rl-t0.6x1-k20-p0.95")


def test_a_prepared_benchmark_keeps_its_name_its_version_and_the_choices_in_its_image(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    problem = Problem("1", None, "See the image.", "B", metadata={"choices_in_image": ["30", "40"]})
    prepared_writer.prepare([problem, Skipped("2", "no answer")], "quiz", "sets", trace_filter=None)
    run.say = lambda problem, draw: "<answer>40</answer>"
    for source in ("tfds:sets/quiz", "tfds:sets/quiz:1.0.0"):
        [(name, result)] = run.evaluate(f"--benchmark={source}")["benchmarks"].items()
        assert (name, result["source"]) == ("quiz", f"tfds:{tmp_path.resolve()}/sets/quiz/1.0.0")
        assert result["accuracy"]["value"] == 0.5


def test_mathverse_by_version_and_beside_the_paper(run, tmp_path, quiz):
    question = "Find x.\nChoices:\nA:30\nB:40"
    rows = [
        {"sample_index": f"{n}.{i}", "problem_index": n, "problem_version": version, "image": "a.png", "answer": "B"}
        | {"question": "" if version == "Vision Only" else question}
        for n in range(8)
        for i, version in enumerate(VERSIONS)
    ]
    (tmp_path / "testmini.json").write_text(json.dumps(rows))

    def say(problem, draw):
        limit = 2 if problem.metadata["version"] == "Vision Only" else 6
        return f"<answer>{40 if problem.metadata['problem_index'] < limit else 30}</answer>"

    run.say = say
    result = run.evaluate(f"--benchmark=mathverse:{tmp_path}")["benchmarks"]["mathverse"]
    assert [figure["value"] for figure in result["versions"].values()] == [0.75] * 4 + [0.25]
    assert result["gap"]["value"] == 0.5
    assert result["accuracy"]["high"] - result["accuracy"]["low"] > 0.4  # Forty independent rows would give 0.28.
    assert all(text in run.page for text in ("62.44", "40 rows here, 3,940 in the paper", "model judges"))


def test_the_papers_rows_give_its_means():
    means = [sum(column) / 9 for column in zip(*evaluations.PAPER.values(), strict=True)]
    assert means == pytest.approx([67.95, 49.26, 69.55, 72.61, 76.04], abs=0.006)


def test_cells_stay_text():
    cell = "a|b\n\x1b[2J<img src=x> ![i](http://e.org) `c` *d* _e_ top_k \\"
    assert markdown.table(["h"], [[cell]]).split("\n")[2] == (
        r"| a\|b \[2J\<img src=x\> !\[i\](http\://e.org) \`c\` \*d\* \_e\_ top_k \\ |"
    )


def test_compare(new_run, quiz, cli, write_rows):
    first, second = new_run("first"), new_run("second")
    first.say = right_if(lambda problem, draw: problem.id in ("1", "2"))
    second.say, second.step = right_if(lambda problem, draw: problem.id != "1"), 60
    first.evaluate(quiz)
    second.evaluate(quiz, "--limit=9", f"--benchmark={write_rows('b.jsonl', [{'question': '?', 'answer': 1}])}")
    report = cli("compare", first.folder.path, second.folder.path / "benchmarks" / "rl-first9")
    result = report["benchmarks"]["quiz"]
    assert (result["problems"], result["unpaired"], result["worse"], len(result["better"])) == (9, 1, ["1"], 7)
    assert (result["difference"]["value"], result["p"]) == pytest.approx((6 / 9, 18 / 256))
    assert (report["left_out"], report["settings"]) == (["b"], {"step": [30, 60], "limit": [None, 9]})

    write_rows("quiz.jsonl", [{"id": 1, "question": "Another", "answer": 1}])
    second.evaluate(quiz, "--label=changed")
    assert "several evaluations" in cli("compare", first.folder.path, second.folder.path)
    assert "not the same" in cli("compare", first.folder.path, second.folder.path / "benchmarks" / "changed")
    assert "two folders" in cli("compare", first.folder.path)


def test_regrading_needs_neither_the_data_nor_jax(run, quiz, tmp_path):
    report = run.evaluate(quiz)
    (tmp_path / "quiz.jsonl").unlink()
    program = "import sys; from cegrpo.cli.main import main; sys.exit(main() or 'jax' in sys.modules)"
    command = [sys.executable, "-c", program, "regrade", "--json", str(run.folder.path)]
    assert json.loads(subprocess.run(command, capture_output=True, check=True).stdout) == report


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("evaluation.json", '{"format": 2}', "has format 2"),
        ("responses/quiz/000004.json", "[{", "000004.json is damaged"),
        ("responses/quiz/000004.json", '[{"id": "5"}]', "damaged"),
    ],
)
def test_refuses_newer_or_damaged_files(run, quiz, cli, file, text, message):
    run.evaluate(quiz)
    run.folder.write_text(f"benchmarks/rl/{file}", text)
    assert message in cli("regrade", run.folder.path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--samples=2", "set --temperature"),
        ("--samples=0", "above 0"),
        ("--temperature=nan", "0 or more"),
        ("--top_k=20", "set --temperature"),
        ("--temperature=1 --top_k=0", "above 0"),
        ("--temperature=1 --top_p=95", "at most 1"),
        ("--label=../up", "a label is"),
        ("--input=code", "needs --given"),
        ("--given=file", "needs an --input"),
        ("--judge=a,http://127.0.0.1:1", "two different judges"),
        ("--judge=a,http://127.0.0.1:1 --judge=a,http://127.0.0.1:1", "two different judges"),
        ("--judge=a,http://127.0.0.1:1,UNSET_KEY_OF_A_TEST", "UNSET_KEY_OF_A_TEST"),
        ("--benchmark=elsewhere/quiz.csv", "two benchmarks would be called quiz"),
    ],
)
def test_bad_flags_leave_no_trace(run, quiz, flags, message):
    with pytest.raises(ValueError, match=message):
        run.evaluate(quiz, *flags.split())
    assert not run.folder.path.exists()


def test_flags_need_a_usable_benchmark(run, write_rows):
    with pytest.raises(ValueError, match="--plain needs --benchmark"):
        run.evaluate("--plain")
    with pytest.raises(DataError, match=r"none of the 1 rows.*gone\.png"):
        run.evaluate(f"--benchmark={write_rows('a.jsonl', [{'image': 'gone.png', 'question': '?', 'answer': 1}])}")
