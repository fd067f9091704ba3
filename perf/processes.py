"""Runs processes under a deadline, and installs what the peers need."""

import contextlib
import dataclasses
import hashlib
import json
import os
import resource
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from perf.cases import Job
from perf.timing import Result

ROOT = Path(__file__).resolve().parents[1]
REQUIREMENTS = ROOT / "perf" / "peers.txt"
ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "PYTHONFAULTHANDLER": "1",  # SIGABRT then prints every thread's stack, even from inside a call into C.
    "TPU_SKIP_MDS_QUERY": "1",
    "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.95",
    # What `startup.keep_freed_memory` does for a run, here for every side alike.
    "GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=1073741824:glibc.malloc.arena_max=1",
}
DUMP_SECONDS = 3  # For a process that is out of time to print its stacks.


@dataclasses.dataclass(frozen=True)
class Ended:
    """What a process printed. `fault` says how it failed, and is empty if it did not."""

    output: str
    log: str
    fault: str

    @property
    def error(self) -> str:
        """The end of the log, then the stacks if it printed any, and last the fault."""
        log, fatal, stacks = self.log.partition("Fatal Python error")
        return (
            f"{log[-2000:]}{fatal}{stacks.partition('Extension modules:')[0]}".strip() + f"\nThe process {self.fault}"
        )


def run(command: Sequence[str], seconds: float) -> Ended:
    """Runs a Python command. When its time is up, it prints its stacks and is killed, with all that it started."""
    path = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "models"), os.environ.get("PYTHONPATH")]))
    environment = ENVIRONMENT | os.environ | {"PYTHONPATH": path}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Inherited, so that SIGABRT leaves no core file of many GB.
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, stdout=output, stderr=log, env=environment, start_new_session=True)
        try:
            status = process.wait(seconds)
            fault = f"ended with status {status}" if status else ""
        except subprocess.TimeoutExpired:
            fault = f"was killed at its deadline, after {seconds:.0f} s"
            process.send_signal(signal.SIGABRT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(DUMP_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # None of its group is left.
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # One that is stuck in a driver may never end.
                process.wait(DUMP_SECONDS)
        output.seek(0)
        log.seek(0)
        return Ended(output.read(), log.read(), fault)


def results(python: str, side: str, jobs: Sequence[Job], seconds: float = 3600) -> list[Result]:
    """Runs the jobs in one process. If it dies or runs out of time, those that are left are errors."""
    ended = run([python, "-m", "perf.side", side, json.dumps([dataclasses.asdict(job) for job in jobs])], seconds)
    found = [json.loads(line) for line in ended.output.splitlines()]
    return found + [{"error": ended.error}] * (len(jobs) - len(found))


def download(hub_id: str) -> None:
    """Into Hugging Face's cache, since the sides run offline."""
    import huggingface_hub

    try:
        huggingface_hub.snapshot_download(hub_id, allow_patterns=["*.json", "*.jinja", "*.txt", "*.safetensors"])
    except (OSError, ValueError) as error:
        raise SystemExit(
            f"Could not download {hub_id}. Use --only for the cases that do without it.\n{error}"
        ) from error


def peer_python() -> str:
    """The peers' interpreter, installed on first use. The list is complete, so Tunix's unused dependencies stay out."""
    digest = hashlib.sha256(REQUIREMENTS.read_bytes() + sys.version.encode()).hexdigest()[:8]
    folder = ROOT / f".venv-peers-{digest}"
    python = str(folder / "bin" / "python")
    if not (folder / "complete").exists():
        print(f"Installing the peers in {folder}", file=sys.stderr)
        create = [sys.executable, "-m", "venv", "--clear", str(folder)]
        pip = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
        install = [*pip, "--no-deps", "--requirement", str(REQUIREMENTS)]
        # PyPI's build for Linux cannot be imported without its CUDA libraries, which other builds do not have.
        torch_libraries = [*pip, "--constraint", str(REQUIREMENTS), "torch"]
        for command in (create, install, torch_libraries):
            if subprocess.run(command, stdout=sys.stderr, check=False).returncode:
                raise SystemExit(
                    f"`{shlex.join(command)}` failed. Fix that, or pass --peer-python with an interpreter that has "
                    f"the packages in {REQUIREMENTS}."
                )
        (folder / "complete").touch()
    return python
