"""The real commands, with the playground's base model."""

import json

from cegrpo.playground import facts


def test_eval_and_then_fidelity(tmp_path, cli, write_rows):
    rows = [{"id": "long", "question": "why " * 99, "answer": 1}]
    workdir = tmp_path / "run"
    command = [
        *("eval", f"--workdir={workdir}", "--config=quickstart", "--config.response.max_tokens=8"),
        *("--config.sampler.slots=1", "--config.sandbox.workers=1", "--limit=1", "--label=a"),
        *("--benchmark=playground:test", f"--benchmark={write_rows('mine.jsonl', rows)}"),
    ]
    report = cli(*command)
    assert [result["rows"] for result in report["benchmarks"].values()] == [1, 1]
    assert "prompt.max_tokens" in report["benchmarks"]["mine"]["unusable"][0]["reason"]

    file = workdir / "benchmarks/a/responses/playground-test/000000.json"
    chunk = json.loads(file.read_text())
    assert all(0 < row["responses"][0]["tokens"] <= 8 for row in chunk)
    chunk[0]["responses"][0]["text"] = f"<perception>{facts.code('test', chunk[0]['id'])}</perception>"
    file.write_text(json.dumps(chunk))
    measured = cli("fidelity", workdir)["benchmarks"]
    assert measured["playground-test"]["recall"]["value"] == 1 and measured["mine"]["recall"] is None
