"""Fresh prefixes, token budgets and the objective's options, from the smoke run's SFT model."""

import shutil

import pytest

from cegrpo.credit import prefixes
from cegrpo.runtime.workdir import Workdir
from commands import before_rl, untimed

pytestmark = pytest.mark.slow


def rl_rows(path):
    return [row for row in untimed(path) if row["stage"] == "rl"]


def test_refreshed_prefixes_count_towards_the_budget_and_resume_exactly(cli, smoke, tmp_path):
    flags = ["--config.rl.prefixes=refresh", "--config.rl.refresh_every=2", "--config.rl.steps=99"]
    harvest, step = Workdir(smoke).summary()["harvest"]["tokens"], rl_rows(smoke)[0]["tokens/generated"]
    resumed, unbroken = before_rl(smoke, tmp_path / "resumed"), before_rl(smoke, tmp_path / "unbroken")
    two = sum(row["tokens/generated"] for row in rl_rows(smoke))
    cli("rl", f"--workdir={resumed}", *flags, f"--config.rl.max_tokens={harvest + two + 1}")
    rows = rl_rows(resumed)
    assert rows[:2] == rl_rows(smoke)
    assert len(rows) == 3
    assert rows[2]["tokens/generated"] > step / 2 + harvest * 0.8
    fresh, first = (prefixes.loads((resumed / name).read_text()) for name in ("prefixes/000002.json", "prefixes.json"))
    assert set(fresh) - set(first)

    budget = f"--config.rl.max_tokens={harvest + sum(row['tokens/generated'] for row in rows) + 1}"
    for path in (resumed, unbroken):
        cli("rl", f"--workdir={path}", *flags, budget)
    assert len(rl_rows(resumed)) == 4
    assert rl_rows(resumed) == rl_rows(unbroken)
    forks = [tree for tree in Workdir(resumed).read_json("trees/000004.json") if tree["prefix"]]
    assert forks
    assert {tree["problem"] for tree in forks} <= {prefix.problem for prefix in fresh}


def test_online_prefixes_need_no_harvest_and_take_every_option(cli, smoke, tmp_path):
    path = before_rl(smoke, tmp_path / "online")
    (path / "prefixes.json").unlink()
    shutil.rmtree(path / "trees")
    options = "prefixes=online resample_rounds=1 normalizer=batch kl=0.1 correction_cap=2 updates_per_batch=2"
    cli("run", f"--workdir={path}", *(f"--config.rl.{option}" for option in options.split()))
    first, second = rl_rows(path)
    assert not (path / "prefixes.json").exists()
    assert (first["responses"], first["updates"], "tied/prefix" in first) == (16, 2, True)
    assert first["kl"] < 1e-7 < second["kl"]
    assert max(first["logprob_gap/max"], second["logprob_gap/max"]) < 1e-4  # So each fork hangs where it was sampled.
    speeds = {name: value for name, value in Workdir(path).metrics()[-1].items() if name.startswith("speed/")}
    assert len(speeds) == 4
    assert min(speeds.values()) > 0
