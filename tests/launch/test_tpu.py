import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

LAUNCH = Path(__file__).parents[2] / "launch"
RUN = ("--", "cegrpo", "run", "--workdir=gs://b/run")


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def names(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("topology", "accelerator", "runtime"),
    [
        ("v5e-4", "v5litepod-4", "v2-alpha-tpuv5-lite"),
        ("v5p-64", "v5p-64", "v2-alpha-tpuv5"),
        ("v6e-64", "v6e-64", "v2-alpha-tpuv6e"),
    ],
)
def test_a_topology_gets_the_clouds_name_and_runtime(cloud, capsys, topology, accelerator, runtime):
    assert cloud.tpu("create", "pod", f"--topology={topology}", "--dry-run") == 0
    assert f" --accelerator-type={accelerator} --runtime-version={runtime} " in capsys.readouterr().out


def test_create_waits_until_active_and_keeps_what_exists(cloud, monkeypatch, capfd):
    monkeypatch.setenv("QUEUE", "WAITING_FOR_RESOURCES\nPROVISIONING\nACTIVE")
    flags = ("--spot", "--zone=us-east5-b", "--project=p", "--service-account=a@b", "--create-flag=--reserved")
    assert cloud.tpu("create", "pod", "--topology=v5e-16", *flags) == 0
    assert (cloud.folder / "states").read_text() == "ACTIVE"
    assert cloud.request().items() >= {"spot": True, "reserved": True, "service_account": "a@b"}.items()
    assert all({"--zone=us-east5-b", "--project=p"} <= set(call) for call in cloud.calls())
    assert cloud.tpu("create", "pod", "--topology=v5e-16") == 0
    assert cloud.tpu("create", "pod", "--topology=v6e-16") == 1
    assert "exists as v5litepod-16" in capfd.readouterr().err
    assert cloud.tpu("start", "pod", *RUN) == 1
    assert "run `install` first" in capfd.readouterr().err
    assert cloud.tpu("delete", "pod") == 0
    assert cloud.request() is None
    assert cloud.tpu("delete", "pod") == 1


def test_a_refused_request_says_why(cloud, monkeypatch, capsys):
    monkeypatch.setenv("QUEUE", "FAILED")
    assert cloud.tpu("create", "pod", "--topology=v6e-64") == 1
    assert "pod is FAILED. no capacity" in capsys.readouterr().err


def test_install_mirrors_the_checkout_and_data_and_keeps_outputs(installed, tmp_path):
    cloud = installed
    write(cloud.checkout, "old.py", "cegrpo/data/a b.py", ".env", "runs/x", "data/x", "env/pyvenv.cfg", "__pycache__/x")
    write(tmp_path, "my data/old.jsonl", "elsewhere/a.png")
    (tmp_path / "my data" / "images").symlink_to(tmp_path / "elsewhere")
    code = {"requirements.txt", "launch/worker.py", "cegrpo/data/a b.py"}
    assert cloud.tpu("install", "pod", f"--data={tmp_path / 'my data'}") == 0
    for home, copy in zip(cloud.homes, cloud.copies, strict=True):
        assert names(copy) == code | {"old.py", "data/old.jsonl", "data/images/a.png"}
        assert {"--constraint=requirements.txt", ".[tpu]"} <= set((home / "installed").read_text().split())

    (cloud.checkout / "old.py").unlink()
    write(cloud.copies[0], "exported/model")
    assert cloud.tpu("install", "pod", "--data=gs://b/my data/") == 0
    assert names(cloud.copies[0]) == code | {"exported/model", "data/sft.jsonl", "data/images/a.png"}
    assert (cloud.copies[1] / "data" / "sft.jsonl").read_text() == "rows"


def test_nothing_starts_on_a_half_made_install(installed, capfd):
    (installed.folder / "broken").touch()
    assert installed.tpu("install", "pod") == installed.tpu("start", "pod", *RUN) == 1
    assert "run `install` first" in capfd.readouterr().err


def test_a_command_starts_detached_and_once_with_its_words_and_secret(installed, awkward, monkeypatch, capfd):
    cloud, secret = installed, "hf_s3cret '\"$(x)\n"
    cloud.plan("train")
    monkeypatch.setenv("SECRET", secret)
    with monkeypatch.context() as dropping:
        dropping.setenv("SSH_TRIES", "2")
        assert cloud.tpu("start", "pod", "--env=SECRET", "--", "cegrpo", "run", *awkward) == 0
    cloud.wait_for_training()
    assert cloud.tpu("start", "pod", *RUN) == cloud.tpu("install", "pod") == 1
    assert cloud.starts() == [1, 1]
    for worker, home in enumerate(cloud.homes):
        assert cloud.arguments(worker) == ["run", *awkward]
        assert (home / "secret").read_text() == secret
        assert not any(b"s3cret" in path.read_bytes() for path in home.glob("*/**/*") if path.is_file())

    assert cloud.tpu("status", "pod") == cloud.tpu("stop", "pod") == cloud.tpu("status", "pod") == 0
    assert cloud.tpu("logs", "pod", "--no-follow") == 0
    out, err = capfd.readouterr()
    assert out.count("cegrpo run is running") == out.count("cegrpo run ended with status 143") == 2
    assert "[0] hello from 0\n[0] saved\n" in out
    assert "[1] hello from 1\n[1] saved\n" in out
    assert "s3cret" not in out + err + str(cloud.calls())


def test_stop_spares_a_stranger_with_an_old_pid_and_kills_only_when_told(installed, monkeypatch, capfd):
    cloud = installed
    cloud.plan("[ $worker = 0 ] && train; train deaf")
    monkeypatch.setattr("slices.SAVE_SECONDS", 0.1)
    cloud.tpu("start", "pod", *RUN)
    cloud.wait_for_training()
    assert cloud.tpu("stop", "pod") == 1
    assert "`stop --kill`" in capfd.readouterr().err
    assert cloud.tpu("stop", "pod", "--kill") == 0
    assert (cloud.homes[1] / "cegrpo-launch/job/status").read_text() == "137\n"

    with subprocess.Popen(["sleep", "600"]) as stranger:
        (cloud.homes[0] / "cegrpo-launch/job/pid").write_text(str(stranger.pid))
        stopped = cloud.tpu("stop", "pod")
        stranger.send_signal(signal.SIGUSR1)
    assert (stopped, stranger.returncode) == (0, -signal.SIGUSR1)


@pytest.mark.parametrize(
    "argv",
    [
        ("run", "--topology=v6e-64", "--delete", "--env=SECRET=s3cret", *RUN),
        ("create", "--topology=v6e-64"),
        ("install",),
        ("start", "--env=SECRET=s3cret", *RUN),
        ("status",),
        ("logs",),
        ("stop",),
        ("delete",),
    ],
    ids=lambda argv: argv[0],
)
def test_a_dry_run_prints_commands_and_runs_none(cloud, capsys, argv):
    assert cloud.tpu(argv[0], "pod", "--dry-run", *argv[1:]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("gcloud compute tpus ")
    assert all(line.startswith(("gcloud ", "# ")) for line in out.splitlines())
    assert "s3cret" not in out + err
    assert cloud.calls() == []


def test_a_dry_runs_commands_work_when_pasted(installed, awkward):
    installed.plan("train")
    argv = [sys.executable, "-S", LAUNCH / "tpu.py", "start", "pod", "--dry-run", "--", "cegrpo", "run", *awkward]
    printed = subprocess.run(argv, capture_output=True, check=True).stdout
    subprocess.run(["bash", "-ec", os.fsdecode(printed)], check=True)
    installed.wait_for_training()
    assert installed.arguments(1) == ["run", *awkward]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("create 'a;b' --topology=v6e-64", "small letters"),
        ("create pod --topology=v9-8", "not like v6e-64"),
        ("create pod --topology=v6e-64 '--project=$(x)'", "not a project id"),
        ("create pod --topology=v6e-64 --slices=0", "not 1 or more"),
        ("install pod --data=missing", "neither a folder nor"),
        ("install pod -- cegrpo run", "takes no command"),
        ("start pod", "end with the command"),
        ("start pod cegrpo run", "goes after --"),
        ("start pod -- cegrpo run --workdir=runs/x", "must outlast"),
        ("start pod -- cegrpo run --workdir runs/x", "must outlast"),
        ("run pod --topology=v6e-64 -- cegrpo run --dry-run", "goes before --"),
        ("logs pod '--worker=0;x'", "neither a worker's number"),
    ],
)
def test_bad_flags_are_refused_before_any_call(cloud, capsys, line, message):
    with pytest.raises(SystemExit, match="2"):
        cloud.tpu(*shlex.split(line))
    assert message in capsys.readouterr().err
    assert cloud.calls() == []


def test_mistakes_get_a_message_before_anything_is_rented(cloud, monkeypatch, capsys):
    def refusal(*flags):
        assert cloud.tpu("run", "pod", "--topology=v6e-64", *flags, *RUN) == 1
        return capsys.readouterr().err

    assert "NOT_SET is not set here" in refusal("--env=NOT_SET")
    assert "s3cret" not in refusal("--env=hf_s3cret")
    (cloud.folder / "empty").mkdir()
    assert "has no files" in refusal(f"--data={cloud.folder / 'empty'}")
    (cloud.folder / "bin" / "gcloud").unlink()
    assert "gcloud is not installed" in refusal()
    with (cloud.checkout / "weights").open("w") as sparse:
        sparse.truncate(200_000_001)
    assert "passes 200 MB at" in refusal()
    assert cloud.calls() == []
