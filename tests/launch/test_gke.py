import os
import shlex

import pytest

FLAGS = ("paper", "--cluster=c", "--topology=v5e-16")
RUN = ("--", "cegrpo", "run")


def test_a_pod_installs_and_becomes_the_command_with_its_words_data_and_secret(cloud, awkward, monkeypatch, capfd):
    words = [*awkward, os.fsdecode(b"\xff")]
    monkeypatch.setenv("SECRET", "hf_s3cret it's")
    cloud.plan("[ -s data/sft.jsonl ] && exit 75")
    flags = ("--env=SECRET", "--data=gs://b/my data", "--create-flag=--priority=high")
    cloud.gke(*FLAGS, *flags, *RUN, *words)
    home, (out, err) = cloud.homes[0], capfd.readouterr()
    assert "failed with status 75" in err  # The fake ends as its one pod does.
    assert cloud.arguments(0) == ["run", *words]
    assert (home / "secret").read_text() == "hf_s3cret it's"
    assert "s3cret" not in out + err + str(cloud.calls())
    assert (home / "signalled").read_text() == (cloud.folder / "starts0").read_text()
    wanted = {"tpu_type": "v5litepod-16", "restart_on_exit_codes": "75", "max_restarts": "50", "priority": "high"}
    assert cloud.request().items() >= wanted.items()


def test_a_local_data_folder_travels_in_the_image(cloud, tmp_path):
    (tmp_path / "rows").mkdir()
    (tmp_path / "rows" / "sft.jsonl").write_text("rows")
    assert cloud.gke(*FLAGS, f"--data={tmp_path / 'rows'}", *RUN) == 0
    assert (cloud.homes[0] / "app" / "data" / "sft.jsonl").read_text() == "rows"


def test_several_slices_are_one_workload(cloud):
    assert cloud.gke(*FLAGS, "--slices=3", *RUN) == 0
    assert cloud.request().items() >= {"num_slices": "3", "tpu_type": "v5litepod-16"}.items()


def test_a_dry_run_prints_the_command_and_runs_none(cloud, capsys):
    assert cloud.gke(*FLAGS, "--dry-run", "--env=SECRET=s3cret", *RUN, "--a=(1,2)") == 0
    out = capsys.readouterr().out
    assert shlex.split(out)[:3] == ["xpk", "workload", "create"]
    assert shlex.split(out)[-1] == "--command=exec python3 launch/worker.py become -- run '--a=(1,2)'"
    assert "s3cret" not in out
    assert cloud.calls() == []


@pytest.mark.parametrize("flags", [*(["--env=A=s3cret" + mark] for mark in '"\\$\n'), ["--create-flag=--dry-run"]])
def test_a_secret_that_xpk_would_mangle_or_print_is_refused(cloud, capsys, flags):
    assert cloud.gke(*FLAGS, "--env=B=s3cret", *flags, *RUN) == 1
    err = capsys.readouterr().err
    assert "XPK" in err
    assert "s3cret" not in err
    assert cloud.calls() == []
