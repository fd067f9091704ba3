"""Weights & Biases: a stand-in for the client, and once the real one, offline."""

import os
import subprocess
import sys
import types
from unittest import mock

import pytest

from cegrpo.runtime import tracking
from cegrpo.runtime.errors import UserError
from cegrpo.runtime.workdir import Workdir

CONFIG = {"seed": 3, "wandb": {"project": "geometry"}}


@pytest.fixture
def wandb(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", client := mock.Mock())
    return client


@pytest.fixture
def folder(tmp_path):
    folder = Workdir(tmp_path / "run")
    folder.create(CONFIG)
    return folder


def train(folder, stage="rl", after=0):
    with tracking.tracked(folder, stage, after) as log:
        for step in (after + 1, after + 2):
            log(step, {"loss": 1 / step})


def test_a_stage_sends_its_config_and_steps(wandb, folder):
    train(folder)
    given, run = wandb.init.call_args.kwargs, wandb.init.return_value
    assert (given["project"], given["config"], given["name"]) == ("geometry", CONFIG, "run/rl")
    assert [(call.kwargs["step"], *call.args) for call in run.log.call_args_list] == [
        (1, {"loss": 1}),
        (2, {"loss": 0.5}),
    ]
    run.finish.assert_called_once_with(exit_code=0)


def test_only_a_stage_that_resumes_goes_on_with_its_run(wandb, folder):
    for stage, after in [("sft", 0), ("rl", 0), ("sft", 2), ("rl", 2), ("rl", 0)]:
        train(folder, stage, after)
    sft, rl, *resumed, afresh = (call.kwargs["id"] for call in wandb.init.call_args_list)
    assert resumed == [sft, rl]
    assert len({sft, rl, afresh}) == 3


def test_nothing_is_sent_unasked_or_from_another_host(wandb, folder):
    train(Workdir(folder.path, writes=False))
    for config in ({"wandb": {"project": ""}}, {}):
        folder.create(config)
        train(folder)
    assert not wandb.mock_calls
    assert folder.read_text(tracking.FILE) is None


@pytest.mark.parametrize(("failing", "logged"), [("init", 0), ("log", 1), ("finish", 2)])
def test_a_failing_service_is_one_warning(wandb, folder, caplog, failing, logged):
    run = wandb.init.return_value
    getattr(wandb if failing == "init" else run, failing).side_effect = RuntimeError("no answer")
    train(folder)
    (warning,) = caplog.messages
    assert "no answer" in warning
    assert run.log.call_count == logged


def test_an_error_of_training_passes_through_and_marks_the_run(wandb, folder):
    with pytest.raises(FloatingPointError), tracking.tracked(folder, "rl", 0):
        raise FloatingPointError
    wandb.init.return_value.finish.assert_called_once_with(exit_code=1)


@pytest.mark.parametrize("found", [None, types.ModuleType("wandb")], ids=["nothing", "a folder of logs"])
def test_a_missing_package_is_refused_only_if_it_is_wanted(monkeypatch, found):
    monkeypatch.setitem(sys.modules, "wandb", found)
    tracking.require("")
    with pytest.raises(UserError, match="pip install wandb"):
        tracking.require("geometry")


@pytest.mark.parametrize(("content", "message"), [({"format": 2}, "upgrade it"), ([], "delete it")])
def test_ids_that_cannot_be_read_are_refused(wandb, folder, content, message):
    folder.write_json(tracking.FILE, content)
    with pytest.raises(UserError, match=message):
        train(folder)


@pytest.mark.slow
def test_the_real_client_takes_what_it_is_given(folder, tmp_path):
    pytest.importorskip("wandb")
    script = """
from cegrpo.runtime import tracking, workdir
with tracking.tracked(workdir.Workdir("run"), "rl", 0) as log:
    log(1, {"reward/correct": 0.4375, "grad_norm": float("nan")})
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB_", "XDG_"))}
    environment |= {"HOME": str(tmp_path), "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    ended = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, timeout=300
    )
    assert (ended.returncode, b"Going on without" in ended.stderr) == (0, False), ended.stderr
    (record,) = tmp_path.glob(f"wandb/offline-run-*/run-{folder.read_json(tracking.FILE)['rl']}.wandb")
    assert all(text in record.read_bytes() for text in (b"reward/correct", b"0.4375", b"geometry", b"seed"))
