"""The command line from end to end, in new processes with one CPU device, as on a laptop."""

import json
import os
import shutil
import subprocess
import sys

import ml_dtypes  # noqa: F401  (teaches NumPy the bfloat16 of the base model)
import numpy as np
import pytest
import safetensors.numpy

import cegrpo
from cegrpo.cli.main import main
from cegrpo.playground import BASE_MODEL
from cegrpo.playground.problems import problems
from cegrpo.runtime.workdir import Workdir
from commands import before_rl, untimed


def test_a_run_leaves_its_results_metrics_and_trees(smoke):
    folder = Workdir(smoke)
    summary, rows, config = folder.summary(), folder.metrics(), cegrpo.load_config("smoke")
    assert summary["base"]["valid"] == 0
    assert summary["sft"]["valid"] > 0.5
    assert summary["rl"]["valid"] > 0.5
    assert summary["harvest"]["prefixes"] == len(folder.read_json("prefixes.json")["prefixes"]) > 0
    steps = [(stage, step + 1) for stage in ("sft", "rl") for step in range(config[stage].steps)]
    assert [(row["stage"], row["step"]) for row in rows] == steps
    assert {"loss", "reward/action_rate", "reward/leak", "truncated", "entropy", "validation/accuracy"} < set(rows[-1])
    assert {"tied/prefix", "tied/ordinary", "tokens/generated", "seconds/sample", "seconds/update"} < set(rows[-1])
    assert rows[-1]["grad_norm"] > 0
    assert rows[-1]["logprob_gap/max"] < 1e-4
    branches = folder.read_json("trees/000001.json")[0]["branches"]
    assert sum(branch["advantage"] for branch in branches) == pytest.approx(0, abs=1e-6)
    assert (smoke / "results.png").read_bytes().startswith(b"\x89PNG")
    assert b"tied/prefix" in next((smoke / "tensorboard" / "rl").iterdir()).read_bytes()


def test_a_run_given_more_steps_ends_as_an_unbroken_one(cli, smoke, tmp_path):
    resumed, unbroken = shutil.copytree(smoke, tmp_path / "resumed"), before_rl(smoke, tmp_path / "unbroken")
    cli("run", f"--workdir={resumed}", "--config.rl.steps=5")
    cli("rl", f"--workdir={unbroken}", "--config.rl.steps=5")
    assert untimed(resumed)[-1]["step"] == 5
    assert untimed(resumed) == untimed(unbroken)
    assert Workdir(resumed).metrics()[: len(untimed(smoke))] == Workdir(smoke).metrics()


def test_trajectory_grpo_with_a_users_reward_needs_no_prefixes(cli, smoke, tmp_path):
    path = before_rl(smoke, tmp_path / "grpo")
    (path / "prefixes.json").unlink()
    (tmp_path / "mine.py").write_text("def reward(response, problem, score): return 100 + score.total")
    folder, function = Workdir(path), f"{tmp_path / 'mine.py'}:reward"
    saved = folder.read_json("config.json")
    folder.write_json("config.json", saved | {"reward": saved["reward"] | {"function": function}})
    flags = ["--config.rl.prefix_share=0", "--config.rl.group_size=8", "--config.rl.batch_size=4"]
    cli("rl", f"--workdir={path}", *flags)
    last = folder.metrics()[-1]
    assert (last["responses"], "tied/prefix" in last) == (32, False)
    assert 99 <= last["reward"] <= 101.3


def test_the_export_answers_as_the_run_did_and_its_tower_is_untouched(cli, smoke, tmp_path):
    cli("export", f"--workdir={smoke}", f"--out={tmp_path / 'model'}")
    trained, base = (
        safetensors.numpy.load_file(path / "model.safetensors") for path in (tmp_path / "model", BASE_MODEL)
    )
    for name, array in base.items():
        assert np.array_equal(array, trained[name]) == ("visual" in name and "merger" not in name), name

    (problem,) = problems("test", 1)
    (tmp_path / "diagram.png").write_bytes(problem.image)
    flags = [f"--model={tmp_path / 'model'}", f"--image={tmp_path / 'diagram.png'}", f"--question={problem.question}"]
    result = cli("generate", *flags, "--max_new_tokens=320")
    assert result["text"] == json.loads((smoke / "eval" / "rl.jsonl").read_text().splitlines()[0])["response"]
    assert len(result["token_ids"]) == len(result["logprobs"])


def test_a_changed_config_is_refused_by_name(smoke, capsys):
    before = (smoke / "config.json").read_bytes()
    assert main(["run", f"--workdir={smoke}", "--config.sft.learning_rate=0.5"]) == 1
    assert "sft.learning_rate was" in capsys.readouterr().err
    assert (smoke / "config.json").read_bytes() == before


@pytest.mark.parametrize(("command", "message"), [("rl", "SFT has not finished"), ("harvest", "run `cegrpo sft`")])
def test_a_stage_out_of_order_says_what_to_run(command, message, tmp_path, capsys):
    assert main([command, "--config=smoke", f"--workdir={tmp_path}"]) == 1
    assert message in capsys.readouterr().err


def test_sft_that_was_made_longer_is_unfinished(smoke, tmp_path, capsys):
    path = before_rl(smoke, tmp_path / "longer")
    (path / "prefixes.json").unlink()
    assert main(["harvest", f"--workdir={path}", "--config.sft.steps=999"]) == 1
    assert "SFT has not finished" in capsys.readouterr().err


def test_data_check_names_each_unusable_row(tmp_path, capsys):
    rows = [{"id": "a", "question": "q", "answer": 1}, {"id": "b", "question": "q", "answer": 1, "image": "gone.png"}]
    (tmp_path / "problems.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert main(["data", "check", str(tmp_path / "problems.jsonl"), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["problems"], [row["id"] for row in result["skipped"]]) == (1, ["b"])


@pytest.mark.slow
def test_a_reader_that_leaves_early_causes_no_error(tmp_path):
    (tmp_path / "problems.jsonl").write_text(json.dumps({"id": "a", "question": "q", "answer": 1}))
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "cegrpo", "data", "check", tmp_path / "problems.jsonl"]
    with os.fdopen(writer) as pipe:
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True, check=False)
    assert done.returncode == 0
    assert "BrokenPipeError" not in done.stderr


@pytest.mark.slow
def test_the_quickstart_learns_from_its_rewards_and_from_its_images(cli, tmp_path):
    summary = cli("run", "--config=quickstart", f"--workdir={tmp_path}")
    assert summary["rl"]["problems"] >= 300
    assert summary["sft"]["valid"] >= 0.95
    assert summary["rl"]["accuracy"] >= summary["sft"]["accuracy"] + 0.15
    assert summary["rl_blank"]["accuracy"] < summary["rl"]["accuracy"] / 2


@pytest.mark.by_hand
def test_tree_credit_learns_in_the_quickstarts_setting(cli, tmp_path):
    summary = cli("run", "--config=quickstart", "--config.rl.method=tree", f"--workdir={tmp_path}")
    assert summary["rl"]["accuracy"] >= summary["sft"]["accuracy"] + 0.15
