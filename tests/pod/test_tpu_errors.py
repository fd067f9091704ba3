"""The command's exit status when the TPU's runtime fails. Only the runtime is made up: JAX's handling of it is real."""

import os
import subprocess
import sys
from unittest import mock

import jax
import pytest

from cegrpo.cli.main import main
from cegrpo.runtime import startup
from cegrpo.training.checkpoints import Checkpoints
from commands import pod

BUSY = "FAILED_PRECONDITION: TPU initialization failed: open(/dev/vfio/0): Device or resource busy"
DENIED = "UNKNOWN: TPU initialization failed: open(/dev/accel0): Permission denied"
HALTED = "FAILED_PRECONDITION: The program continuator has halted unexpectedly."

# JAX imports whatever is in `jax_plugins`. It registers its own TPU backend with these same settings.
PLUGIN = """
import os
import jax
from jax._src import xla_bridge

def start():
    raise jax.errors.JaxRuntimeError(os.environ["TPU_ERROR"])

def initialize():
    xla_bridge.register_backend_factory("tpu", start, priority=300, fail_quietly=True)
"""
MAIN = "from cegrpo.runtime import startup; startup._has_tpu = lambda: True; import cegrpo.__main__"


@pytest.fixture
def on_broken_tpu(tmp_path):
    """Starts the command on a lone host whose TPU fails with `error`. On a real one JAX picks these platforms."""
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins" / "broken_tpu.py").write_text(PLUGIN)

    def start(command, error, platforms="tpu,cpu", **variables):
        own = {
            "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]),
            "TPU_WORKER_HOSTNAMES": "localhost",
            "TPU_ERROR": error,
            "JAX_PLATFORMS": platforms,
        }
        argv = [sys.executable, "-c", MAIN, command, "--config=smoke", f"--workdir={tmp_path / 'run'}"]
        started.append(subprocess.Popen(argv, env=os.environ | variables | own, stderr=subprocess.PIPE, text=True))
        return started[-1]

    started = []
    yield start
    for process in started:
        with process:
            process.kill()


def ending(process):
    said = process.communicate(timeout=100)[1]
    return process.returncode, said


def run(tmp_path):
    return main(["run", "--config=smoke", f"--workdir={tmp_path}"])


@pytest.mark.parametrize(
    ("text", "status"),
    [
        (BUSY, 75),
        ("UNKNOWN: TPU initialization failed: open(/dev/vfio/12): Device or resource busy; Couldn't open iommu", 75),
        ("UNKNOWN: TPU initialization failed: open(/dev/accel3): Device or resource busy", 75),
        (DENIED, 1),
        ("NOT_FOUND: TPU initialization failed: open(/dev/vfio/0): No such file or directory", 1),
        ("UNAVAILABLE: TPU initialization failed: open(/dev/vfio/vfio): No such file or directory", 1),
        ("INTERNAL: open(/mnt/disk): Device or resource busy", 1),
    ],
)
def test_only_a_busy_tpu_is_worth_another_try(text, status, tmp_path, monkeypatch):
    error = RuntimeError(f"Unable to initialize backend 'tpu': {text}")
    error.__context__ = jax.errors.JaxRuntimeError(text)
    monkeypatch.setattr(jax, "process_count", mock.Mock(side_effect=error))
    assert run(tmp_path) == status


@pytest.mark.parametrize("saving", [False, True], ids=["in a step", "in a save"])
@pytest.mark.parametrize(("text", "status"), [(HALTED, 75), ("INTERNAL: Mosaic failed to compile TPU kernel", 1)])
def test_a_program_that_halts_is_worth_another_try(text, status, saving, tmp_path, monkeypatch):
    def work(*_, **__):
        if not saving:
            raise jax.errors.JaxRuntimeError(text)
        with Checkpoints(tmp_path / "latest") as checkpoints, checkpoints._explained(1):
            raise jax.errors.JaxRuntimeError(text)

    monkeypatch.setattr("cegrpo.stages.opening.open_run", work)
    assert run(tmp_path) == status


def test_a_tpus_host_runs_on_its_cpu_if_told_to(monkeypatch):
    monkeypatch.setattr(startup, "_has_tpu", lambda: True)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    startup.join_hosts(1)
    assert jax.default_backend() == "cpu"


@pytest.mark.slow
@pytest.mark.parametrize(("error", "status"), [(BUSY, 75), pytest.param(DENIED, 1, marks=pytest.mark.slow)])
def test_a_run_does_not_fall_back_to_the_cpu(on_broken_tpu, error, status, tmp_path):
    found, said = ending(on_broken_tpu("run", error, platforms=""))
    assert found == status
    assert error in said
    assert "JAX_PLATFORMS=cpu" in said
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("error", "status"), [(BUSY, 75), (DENIED, 1)])
def test_a_sweep_ends_as_its_children_do(on_broken_tpu, error, status):
    found, said = ending(on_broken_tpu("sweep", error))
    assert found == status
    assert said.count(f"Unable to initialize backend 'tpu': {error}") == said.count("Variant ") == 2


@pytest.mark.slow
def test_a_host_whose_tpu_is_busy_does_not_wait_for_the_others(on_broken_tpu):
    first, second = pod(2, 1)
    on_broken_tpu("run", "", platforms="cpu", **first)  # Its backend waits for the second's.
    assert ending(on_broken_tpu("run", BUSY, **second))[0] == 75
