"""Starts a side's process, and builds the peers' environment."""

import dataclasses
import hashlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from perf.cases import Job
from perf.timing import Result

ROOT = Path(__file__).resolve().parents[1]
REQUIREMENTS = ROOT / "perf" / "peers.txt"
ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "TPU_SKIP_MDS_QUERY": "1",
    "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.95",
    # What `startup.keep_freed_memory` does for a run, here for every side alike.
    "GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=1073741824:glibc.malloc.arena_max=1",
}


def results(python: str, side: str, jobs: Sequence[Job], timeout: float = 3600) -> Iterator[Result]:
    """Each job's result as it ends. If the process dies or runs out of time, the rest are errors."""
    command = [python, "-m", "perf.side", side, json.dumps([dataclasses.asdict(job) for job in jobs])]
    path = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "models"), os.environ.get("PYTHONPATH")]))
    environment = ENVIRONMENT | os.environ | {"PYTHONPATH": path}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=environment) as process,
    ):
        assert process.stdout
        (timer := threading.Timer(timeout, process.kill)).start()
        try:
            for _ in jobs:
                if line := process.stdout.readline():
                    yield json.loads(line)
                else:
                    why = f"ended with status {process.wait()}" if timer.is_alive() else "ran out of time"
                    yield {"error": f"{Path(log.name).read_text(errors='replace')[-1000:]}\nThe process {why}"}
        finally:
            timer.cancel()
            process.kill()


def peer_python() -> str:
    """The peers' interpreter, installed on first use. The list is complete, so Tunix's unused dependencies stay out."""
    digest = hashlib.sha256(REQUIREMENTS.read_bytes() + sys.version.encode()).hexdigest()[:8]
    folder = ROOT / f".venv-peers-{digest}"
    python = str(folder / "bin" / "python")
    if not (folder / "complete").exists():
        print(f"Installing the peers in {folder}", file=sys.stderr)
        create = [sys.executable, "-m", "venv", "--clear", str(folder)]
        install = [python, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "-r", str(REQUIREMENTS)]
        for command in (create, install):
            if subprocess.run(command, stdout=sys.stderr, check=False).returncode:
                raise SystemExit(
                    f"`{shlex.join(command)}` failed. Fix that, or pass --peer-python with an interpreter that has "
                    f"the packages in {REQUIREMENTS}."
                )
        (folder / "complete").touch()
    return python
