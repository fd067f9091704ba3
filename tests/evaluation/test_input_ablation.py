"""The input study and the two-stage baseline."""

import shutil

import pytest

import fake_endpoint
from cegrpo.evaluation.input_ablation import read_texts
from cegrpo.evaluation.store import EvaluationStore
from cegrpo.runtime.errors import DataError, UserError
from cegrpo.synthesis.llm_client import Endpoint
from scripted import Script, collect, evaluate


@pytest.mark.parametrize("condition", ["code", "image+code", "description", "image+description"])
def test_given_texts(run, quiz, write_rows, condition):
    given, script = write_rows("given.jsonl", [{"id": n, "text": f"diagram {n}"} for n in range(1, 10)]), Script()
    result = evaluate(run, script, quiz, input=condition, given=given)["benchmarks"]["quiz"]
    shown = script.asked[1]
    assert shown.question.endswith("\ndiagram 2\n\nFind x2.") and (shown.image is not None) == ("image" in condition)
    assert result["accuracy"]["value"] == 0.9 and [row["id"] for row in result["unusable"]] == ["10"]
    write_rows("given.jsonl", [{"id": 1, "text": "another"}])
    with pytest.raises(UserError, match="given texts of quiz have changed"):
        collect(run, script, quiz, input=condition, given=given)


def test_own_code_is_written_from_the_image_and_then_shown_alone(run, quiz):
    def say(problem, draw):
        if problem.image:
            return f"<perception>\n1: x = {problem.id}\n</perception><answer>0</answer>" if problem.id != "4" else ""
        return f"The answer is {problem.question.partition('x = ')[2].split()[0]}."

    script = Script(say)
    result = evaluate(run, script, quiz, input="own_code", plain="Be brief.", temperature=0.5)["benchmarks"]["quiz"]
    asked_with = [(options.plain, options.temperature) for options, _ in script.calls]
    assert asked_with == [(None, 0)] * 3 + [("Be brief.", 0.5)] * 3
    assert result["accuracy"]["value"] == 0.9 and result["unusable"] == [{"id": "4", "reason": "it has no code"}]


def test_an_evaluation_with_drafts_opens_outside_its_run(run, quiz, tmp_path):
    copy = shutil.copytree(collect(run, Script(), quiz, input="own_code"), tmp_path / "copy")
    assert (copy / "drafts").is_dir() and EvaluationStore.find(str(copy)).manifest()


def test_a_first_stage_behind_an_endpoint(run, quiz):
    script, again = Script(), Script()
    with fake_endpoint.serve(lambda _: fake_endpoint.error(404, "no")) as server, pytest.raises(UserError, match="404"):
        collect(run, script, quiz, input="code", first_stage=Endpoint("mistyped", server.url))
    with fake_endpoint.serve(lambda request: "Here:\n```python\nplot()\n```") as server:
        folder = collect(run, script, quiz, input="code", first_stage=Endpoint("parser", server.url))
    (request,) = server.requests  # The ten problems have one image.
    assert len(request.images) == 1 and "Find" not in request.text
    assert script.asked[0].question.endswith(":\nplot()\n\nFind x1.")
    collect(run, again, quiz, input="code", given=folder / "given.json", label="again")
    assert again.asked == script.asked


def test_the_playground_knows_its_own_code(run):
    collect(run, script := Script(), "playground:test", limit=1, input="code")
    assert "# angle BAC" in script.asked[0].question


def test_reads_texts_as_people_save_them(tmp_path, caplog):
    file = tmp_path / "texts.csv"
    file.write_bytes('\ufeffID;Benchmark;Text\r\n1;a;"x\r\ny"\r\n\r\n1;B;z\r\n9;;unused\r\n'.encode())
    assert read_texts(file, {"a": ["1"], "b": ["1"]}) == {"a": {"1": "x\ny"}, "b": {"1": "z"}}
    assert "1 rows are for no problem here" in caplog.text


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"id": 1, "text": "x"}], "line 1: id '1' is in both a and b"),
        ([{"id": 2, "text": "x"}, {"id": 2, "text": "y"}], "line 2: id '2' has another text"),
        ([{"id": 2, "caption": "x"}], 'needs an "id" and a "text"'),
        ([{"id": 2, "text": "x"}], "no text for b"),
    ],
)
def test_ambiguous_texts_are_refused(write_rows, rows, message):
    with pytest.raises(DataError, match=message):
        read_texts(write_rows("texts.jsonl", rows), {"a": ["1", "2"], "b": ["1"]})


def test_given_texts_under_a_title_and_with_ids_as_floats(tmp_path):
    (tmp_path / "given.csv").write_text("Descriptions\n\nid,text\n17.0,A square\n1.0,A circle\n")
    texts = read_texts(tmp_path / "given.csv", {"quiz": ["17", "1", "1.0"]})
    assert texts == {"quiz": {"17": "A square", "1.0": "A circle"}}
