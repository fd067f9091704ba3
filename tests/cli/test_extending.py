"""The examples of docs/extending.md, each saved as its section says and run from outside the checkout."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from cegrpo.config.keys import KEYS
from cegrpo.runtime.workdir import Workdir
from commands import saved_arrays

PAGE = (Path(__file__).parents[2] / "docs" / "extending.md").read_text(encoding="utf-8")
SECTION = r"\n## .*\n\n`--config\.([\w.]+)=(\w+\.py):(\w+)`(?s:.*?)```python\n((?s:.*?))```"
EXAMPLES = {key: (file, name, code) for key, file, name, code in re.findall(SECTION, PAGE)}


def save(folder, key):
    """Gives the example's flag."""
    file, name, code = EXAMPLES[key]
    (folder / file).write_text(code)
    return f"--config.{key}={file}:{name}"


def test_each_seam_has_an_example_of_15_lines_or_fewer():
    assert set(EXAMPLES) == {name for name, key in KEYS.items() if key.bound.names_code}
    assert max(code.count("\n") for *_, code in EXAMPLES.values()) <= 15


@pytest.mark.slow
def test_six_seams_work_together_and_the_run_exports_and_tests_from_another_folder(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = [save(tmp_path, key) for key in EXAMPLES if key != "task"]
    flags = [f"{flag}(bonus=0.02)" if "with_entropy" in flag else flag for flag in flags]
    summary = cli("run", "--config=smoke", "--workdir=run", "--config.data.validation=", *flags)
    workdir = Workdir("run")
    steps = [row for row in workdir.metrics() if row["stage"] == "rl"]
    trees = [tree for step in (1, 2) for tree in workdir.read_json(f"trees/{step:06}.json")]

    assert all(0 < row["reward/length"] < 0.1 and row["loss/entropy"] > 0 and row["updates"] == 1 for row in steps)
    prefixes = workdir.read_json("prefixes.json")["prefixes"]
    assert summary["harvest"]["events"]["think"] > 0.8 * len(prefixes)
    for tree in trees:
        rewards = sorted(branch["reward"] for branch in tree["branches"])
        median = (rewards[1] + rewards[2]) / 2
        assert [b["advantage"] for b in tree["branches"]] == pytest.approx(
            [b["reward"] - median for b in tree["branches"]], abs=2e-6
        )
    assert all(row["responses"] == 32 and "tied/prefix" in row for row in steps)
    assert max(row["logprob_gap/max"] for row in steps) < 1e-4  # So each fork hangs where it was sampled.
    names = saved_arrays(workdir.path, "rl")
    assert any("-mu-" in name for name in names) and not any("-nu-" in name for name in names)  # Lion has one moment.

    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere)
    cli("export", f"--workdir={workdir.path}")
    assert (workdir.path / "export" / "model.safetensors").exists()
    workdir.write_json("summary.json", {name: entry for name, entry in summary.items() if name != "rl"})
    assert cli("eval", f"--workdir={workdir.path}")["rl"] == summary["rl"]


@pytest.mark.slow
def test_the_task_trains_on_its_own_tags(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path, "task")
    [config] = [code for code in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) if "def get_config" in code]
    Path("sums_config.py").write_text(config)
    Path("ten.py").write_text("TEN = 10\n")
    Path("more.py").write_text(
        "from ten import TEN\nasync def more(response, problem, score): return score.total + TEN\n"
    )
    subprocess.run([sys.executable, "sums_config.py"], check=True, timeout=120)
    settings = ["sandbox.cpu_seconds=1e-6", "reward.function=more.py:more"]  # No sandbox could start in that time.
    cli("run", "--config=sums_config.py", "--workdir=run", *(f"--config.{setting}" for setting in settings))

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
