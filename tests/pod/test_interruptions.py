"""A run that is killed again and again, against an unbroken one."""

import random
import signal
import time

import numpy as np
import pytest

from cegrpo.cli.main import main
from cegrpo.runtime.workdir import Workdir
from commands import saved_arrays, untimed


@pytest.mark.parametrize(
    "ten",
    [pytest.param(False, id="three", marks=pytest.mark.slow), pytest.param(True, id="ten", marks=pytest.mark.by_hand)],
)
def test_kills_and_a_sigterm_change_nothing(cli, smoke, tmp_path, capsys, ten):
    folder, rng = Workdir(tmp_path), random.Random(0)
    command = [
        "run",
        "--config=smoke",
        f"--workdir={tmp_path}",
        "--config.sft.save_every=4",
        "--config.rl.save_every=1",
    ]

    def saving(stage, which="latest"):
        return any(tmp_path.glob(f"checkpoints/{stage}/{which}/*tmp*"))

    def start_until(condition):
        process = cli.start(*command)
        while not condition():
            assert process.poll() is None, cli.finish(process)
            time.sleep(0.01)
        return process

    def rows():
        return (folder.read_text("metrics.jsonl") or "").count("\n")

    def kill(process):
        process.kill()
        cli.finish(process, -signal.SIGKILL)

    def kill_soon_after(condition):
        process = start_until(condition)
        time.sleep(rng.uniform(0, 0.5))
        kill(process)

    kill_soon_after((tmp_path / "config.json").exists)
    if ten:
        kill_soon_after(lambda: rows() >= 2)
    kill(start_until(lambda: rows() >= 12 and saving("sft")))

    process = start_until(lambda: rows() >= 21)
    assert main(command) == 75
    assert f"is in use by pid {process.pid}" in capsys.readouterr().err
    process.terminate()
    cli.finish(process, 143)
    assert [path.name for path in (tmp_path / "checkpoints/sft/latest").iterdir()] == [str(rows())]

    if ten:
        for target in sorted(rng.sample(range(rows() + 5, 66), 2)):
            kill_soon_after(lambda target=target: rows() >= target)
        kill(start_until(lambda: saving("sft", "best")))
        kill_soon_after(lambda: "sft" in folder.summary())
        kill_soon_after((tmp_path / "prefixes.json").exists)
    kill(start_until(lambda: saving("rl")))
    if ten:
        kill(start_until(lambda: rows() == 72))

    broken, unbroken = cli(*command), Workdir(smoke).summary()
    del broken["harvest"]["seconds"], unbroken["harvest"]["seconds"]
    assert broken == unbroken
    assert untimed(tmp_path, leaving_out=()) == untimed(smoke, leaving_out=())
    for stage, which in (("sft", "best"), ("rl", "best"), ("rl", "latest")):
        np.testing.assert_equal(saved_arrays(tmp_path, stage, which), saved_arrays(smoke, stage, which))
