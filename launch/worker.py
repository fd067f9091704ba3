"""The launchers' half on each worker: installs cegrpo, and runs one command at a time, detached.

It runs on the image's own Python, and imports nothing from the checkout. All that it keeps is in ~/cegrpo-launch.
"""

from __future__ import annotations

import argparse
import contextlib
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

FOLDER = "cegrpo-launch"
REPORT = "cegrpo-worker "

_HOME = Path.home() / FOLDER
_CHECKOUT, _JOB, _BIN = _HOME / "checkout", _HOME / "job", _HOME / "venv" / "bin"
# The pins depend on the version of Python, and those of 3.11 are the ones that the tests run on.
_PYTHON = "3.11"
_FETCH = "import gcsfs, sys; gcsfs.GCSFileSystem().get(sys.argv[1] + '/', sys.argv[2], recursive=True)"
_SUPERVISE = '"$@" & echo $! >"$0/pid"; wait $!; echo $? >"$0/status"'


def install(data: str | None) -> None:
    """Replaces the checkout with the uploaded one and installs it. Files that commands wrote there stay."""
    if _running():
        raise ValueError("a command is running: stop it first")
    manifest = _HOME / "files.json"
    for name in json.loads(manifest.read_text()) if manifest.exists() else []:
        (_CHECKOUT / name).unlink(missing_ok=True)
    shutil.rmtree(_CHECKOUT / "build", ignore_errors=True)  # setuptools would pack the deleted modules from there.
    with tarfile.open(_HOME / "upload.tar") as archive:
        names = archive.getnames()
        if any(name.startswith("data/") for name in names):
            shutil.rmtree(_CHECKOUT / "data", ignore_errors=True)
        manifest.write_text(json.dumps([name for name in names if not name.startswith("data/")]))
        archive.extractall(_CHECKOUT)
    _prepare(_CHECKOUT, data)


def _prepare(checkout: Path, data: str | None) -> None:
    (_HOME / "installed").unlink(missing_ok=True)
    uv = _HOME / "uv" / "bin" / "uv"
    if not uv.exists():
        subprocess.run(["python3", "-m", "pip", "install", "--quiet", f"--target={_HOME / 'uv'}", "uv"], check=True)
    if not (_BIN / "python").exists():
        subprocess.run([uv, "venv", "--quiet", f"--python={_PYTHON}", _BIN.parent], check=True)
    packages = ["--constraint=requirements.txt", "--reinstall-package=cegrpo", ".[tpu]", "gcsfs"]
    subprocess.run(
        [uv, "pip", "install", "--quiet", f"--python={_BIN / 'python'}", *packages], cwd=checkout, check=True
    )
    if data:
        shutil.rmtree(checkout / "data", ignore_errors=True)
        subprocess.run([_BIN / "python", "-c", _FETCH, data, checkout / "data"], check=True)
    (_HOME / "installed").touch()


def start(attempt: str, arguments: list[str], with_env: bool) -> None:
    """Starts cegrpo in a session of its own. gcloud repeats a command if ssh drops, so an attempt starts only once."""
    secrets = _HOME / "env.json"
    try:
        if report().get("attempt") == attempt:
            return
        env = json.loads(secrets.read_text()) if with_env else {}
    finally:
        secrets.unlink(missing_ok=True)
    if not (_HOME / "installed").exists():
        raise ValueError("cegrpo is not installed: run `install` first")
    with (_HOME / "lock").open("w") as lock, (_HOME / "log").open("a") as log:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError("a command is running: stop it first") from None
        shutil.rmtree(_JOB, ignore_errors=True)
        _JOB.mkdir()
        (_JOB / "job.json").write_text(json.dumps({"attempt": attempt, "arguments": arguments}))
        print(f"Started at {time.strftime('%F %T %Z')}: cegrpo {arguments[0]}", file=log, flush=True)
        shell = subprocess.Popen(
            ["/bin/sh", "-c", _SUPERVISE, _JOB, _BIN / "cegrpo", *arguments],
            cwd=_CHECKOUT,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **env},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
    while _number("pid") is None and shell.poll() is None:
        time.sleep(0.01)


def stop(wait: float, kill: bool, for_good: bool) -> None:
    """Sends SIGTERM and waits. After that, `kill` sends SIGKILL. `for_good` tells a watch not to start it again."""
    if for_good and _JOB.exists():
        (_JOB / "stopped").touch()
    if not _ended_by(signal.SIGTERM, wait) and not (kill and _ended_by(signal.SIGKILL, 60)):
        raise ValueError(f"still running {wait:g} s after SIGTERM. `stop --kill` ends it without a save")


def _ended_by(number: int, wait: float) -> bool:
    pid = _number("pid")
    if pid and _running():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
    deadline = time.monotonic() + wait
    while _running() and time.monotonic() < deadline:
        time.sleep(0.05)
    return not _running()


def report() -> dict[str, object]:
    """The latest command. One that is not running and has no status was lost, as in a reboot."""
    job = json.loads((_JOB / "job.json").read_text()) if (_JOB / "job.json").exists() else {}
    running = _running()  # Read before the status, which is written before the lock is let go.
    stopped = (_JOB / "stopped").exists()
    return {"host": os.uname().nodename, **job, "running": running, "status": _number("status"), "stopped": stopped}


def _running() -> bool:
    """Asks the lock that the command holds, since after a reboot the pid file may name any process."""
    with (_HOME / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _number(name: str) -> int | None:
    text = (_JOB / name).read_text() if (_JOB / name).exists() else ""
    return int(text) if text else None


def become(data: str | None, arguments: list[str]) -> None:
    """In a container: installs the current folder, and becomes cegrpo so that it gets the container's signals."""
    _HOME.mkdir(exist_ok=True)
    _prepare(Path.cwd(), data)
    os.execve(_BIN / "cegrpo", ["cegrpo", *arguments], {"PYTHONUNBUFFERED": "1", **os.environ})


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["install", "start", "stop", "report", "become"])
    parser.add_argument("--data")
    parser.add_argument("--attempt")
    parser.add_argument("--wait", type=float)
    for flag in ("--with-env", "--kill", "--for-good"):
        parser.add_argument(flag, action="store_true")
    split = argv.index("--") if "--" in argv else len(argv)
    args, arguments = parser.parse_args(argv[:split]), argv[split + 1 :]
    actions = {
        "install": lambda: install(args.data),
        "start": lambda: start(args.attempt, arguments, args.with_env),
        "stop": lambda: stop(args.wait, args.kill, args.for_good),
        "report": lambda: sys.stdout.write(f"{REPORT}{json.dumps(report())}\n"),
        "become": lambda: become(args.data, arguments),
    }
    try:
        actions[args.action]()
    except (ValueError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"{os.uname().nodename}: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
