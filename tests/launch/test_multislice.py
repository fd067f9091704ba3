"""`tpu.py --slices=2`. Workers 0 and 1 are those of pod-0, and 2 and 3 those of pod-1."""

import importlib
import threading

import pytest

pytestmark = pytest.mark.slow

COMMAND = ("--", "cegrpo", "run", "--workdir=gs://b/run")
TWO = ("pod", "--topology=v6e-64", "--slices=2")


def test_slices_are_created_and_deleted_as_one(cloud, capsys):
    assert cloud.tpu("create", *TWO) == cloud.tpu("create", *TWO) == 0
    assert cloud.request().items() >= {"names": ["pod"], "node_count": "2", "node_prefix": "pod"}.items()
    assert cloud.tpu("create", "pod", "--topology=v6e-64") == 1
    assert "exists as v6e-64 with --slices=2" in capsys.readouterr().err
    assert cloud.tpu("start", "pod", "--slices=3", *COMMAND) == 1
    assert "created with --slices=2, not 3" in capsys.readouterr().err
    assert cloud.tpu("delete", "pod") == 0
    assert cloud.request() is None


def test_commands_find_every_slice_by_the_name_alone(two_installed, capfd):
    cloud = two_installed
    cloud.plan("train")
    assert cloud.tpu("start", "pod", "--env=SECRET=x", *COMMAND) == 0
    cloud.wait_for_training()
    assert [(home / "secret").read_text() for home in cloud.homes] == ["x"] * 4
    assert cloud.tpu("stop", "pod") == cloud.tpu("status", "pod") == 0
    assert cloud.tpu("logs", "pod", "--worker=1", "--no-follow") == 0
    lines = capfd.readouterr().out.splitlines()
    assert [line[:5] for line in lines if line.endswith("status 143")] == ["pod-0", "pod-0", "pod-1", "pod-1"]
    assert sorted(line for line in lines if "hello" in line) == ["[pod-0 1] hello from 1", "[pod-1 1] hello from 3"]


def test_a_lost_slice_is_named_and_the_others_still_stop(two_installed, capfd):
    cloud = two_installed
    cloud.plan("train")
    cloud.tpu("start", "pod", *COMMAND)
    cloud.wait_for_training()
    (cloud.folder / "lost").write_text("pod-0")
    assert (cloud.tpu("status", "pod"), cloud.tpu("stop", "pod")) == (0, 1)
    out, err = capfd.readouterr()
    assert "pod is PREEMPTED. It has lost pod-0" in out
    assert "on pod-0, " in err
    assert [(home / "cegrpo-launch/job/status").exists() for home in cloud.homes] == [False, False, True, True]


def test_one_preempted_slice_replaces_all_and_one_failed_worker_restarts_all(two_installed):
    cloud = two_installed
    preempted = '[ $worker = 3 ] || exit 0; echo pod-1 >"$CLOUD/lost"; exit 143'
    cloud.plan(preempted, "[ $worker = 2 ] && exit 75; train", "exit 0")
    assert cloud.tpu("run", *TWO, "--retries=1", "--delete", *COMMAND) == 0
    assert cloud.starts() == [3] * 4
    assert len(cloud.calls("--node-count=2")) == 1
    assert cloud.request() is None


def test_one_slices_log_does_not_hold_up_the_next(cloud, monkeypatch):
    all_following = threading.Barrier(3, timeout=30)
    monkeypatch.setattr("job.call", lambda *_, **__: all_following.wait())
    importlib.import_module("slices").Slices("pod", (), dry_run=False, count=3).logs("all", 20, follow=True)


def test_a_dry_run_prints_each_slices_commands(cloud, capsys):
    assert cloud.tpu("run", *TWO, "--dry-run", *COMMAND) == 0
    out = capsys.readouterr().out
    assert " create pod --node-count=2 --node-prefix=pod " in out
    assert out.count(" ssh pod-0 ") == out.count(" ssh pod-1 ") == out.count(" ssh ") / 2 > 0
    assert cloud.calls() == []
