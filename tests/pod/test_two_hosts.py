"""Two processes of two devices each, on loopback, against one process."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

from cegrpo.run_folder import RunFolder
from commands import before_rl, pod, saved_arrays, untimed

pytestmark = pytest.mark.slow
ONE_ROW_EACH = "--config.train.tokens_per_device=384"


def on_two_hosts(cli, *arguments):
    processes = [cli.start(*arguments, **own) for own in pod(hosts=2, devices=2)]
    try:
        return [cli.finish(process) for process in processes]
    finally:
        for process in processes:
            process.kill()


def assert_alike(path, reference, stage):
    """Within rounding, as Adam magnifies it: a weight's error is measured against how far training moved it."""
    rows, expected = (untimed(run, leaving_out=("tokens/real_share", "logprob_gap")) for run in (path, reference))
    assert len(rows) == len(expected)
    for row, want in zip(rows, expected, strict=True):
        assert row == pytest.approx(want, rel=2e-3, abs=2e-5)
    arrays, expected = saved_arrays(path, stage), saved_arrays(reference, stage)
    for name in (name for name in expected if name.startswith("policy")):
        assert np.linalg.norm(arrays[name] - expected[name]) < 1e-4 * np.linalg.norm(expected[name]), name


@pytest.fixture(scope="module")
def podded(cli, tmp_path_factory):
    path = tmp_path_factory.mktemp("pod") / "run"
    first, second = on_two_hosts(cli, "run", "--config=smoke", f"--workdir={path}", ONE_ROW_EACH)
    assert (first, second) == (RunFolder(path).summary(), None)
    return path


def test_smoke_gives_the_same_losses_weights_and_responses(podded, smoke):
    assert_alike(podded, smoke, "rl")
    for name in ("prefixes.json", "eval/rl.jsonl"):
        assert (podded / name).read_text() == (smoke / name).read_text()


def test_a_host_whose_groups_all_tie_keeps_in_step_and_seven_problems_count_once(cli, smoke, podded, tmp_path):
    """With two groups a step, each host has one. Each run goes on from a checkpoint of the other's host count."""
    one, two = before_rl(podded, tmp_path / "one"), before_rl(smoke, tmp_path / "two")
    for folder in map(RunFolder, (one, two)):
        config = folder.read_json("config.json")
        config["data"]["limit"]["test"] = 7
        folder.write_json("config.json", config)
    flags = ["--config.rl.batch_size=2", "--config.rl.steps=5"]
    cli("run", f"--workdir={one}", *flags, "--config.train.tokens_per_device=768")
    on_two_hosts(cli, "run", f"--workdir={two}", *flags, ONE_ROW_EACH)
    assert any(row.get("tied") == 0.5 and row["updates"] == 1 for row in untimed(two))
    assert_alike(two, one, "rl")
    outcomes = [[json.loads(line) for line in (path / "eval/rl.jsonl").read_text().splitlines()] for path in (one, two)]
    assert outcomes[0] == outcomes[1]
    assert len({outcome["id"] for outcome in outcomes[1]}) == RunFolder(two).summary()["rl"]["problems"] == 7


def test_two_hosts_export_the_whole_model(cli, podded, tmp_path):
    path = shutil.copytree(podded, tmp_path / "run")
    on_two_hosts(cli, "export", f"--workdir={path}")
    exported = safetensors.numpy.load_file(path / "export" / "model.safetensors")
    saved = saved_arrays(path, "rl", "best")["decoder-layers-mlp-up_proj-weight"]
    np.testing.assert_array_equal(exported["model.language_model.layers.1.mlp.up_proj.weight"], saved[1])
