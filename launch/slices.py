"""A TPU slice and its workers, through gcloud. The queued resource and its one node have the same name."""

from __future__ import annotations

import json
import shlex
import tarfile
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import job
import worker

POLL_SECONDS = 30.0
SAVE_SECONDS = 600.0
ENDED = ("SUSPENDING", "SUSPENDED", "FAILED")

_WORKER = f"{worker.FOLDER}/worker.py"
# Without these, ssh to a preempted worker hangs.
_SSH_OPTIONS = ("-oConnectTimeout=30", "-oServerAliveInterval=30")


@dataclass(frozen=True)
class Request:
    topology: job.Topology
    flags: tuple[str, ...]


@dataclass(frozen=True)
class Resource:
    """A queued resource. The state is the API's, or ABSENT."""

    state: str = "ABSENT"
    accelerator: str = ""
    by_user: bool = False
    error: str = ""


@dataclass(frozen=True)
class Report:
    """A worker's latest command: see `worker.report`."""

    host: str = "a worker"
    attempt: str | None = None
    arguments: Sequence[str] = ()
    running: bool = False
    status: int | None = None
    stopped: bool = False

    def __str__(self) -> str:
        if self.attempt is None:
            return f"{self.host}: nothing started"
        ending = "was lost" if self.status is None else f"ended with status {self.status}"
        return f"{self.host}: cegrpo {self.arguments[0]} {'is running' if self.running else ending}"


@dataclass(frozen=True)
class Upload:
    """The files that each worker is sent, and the gs:// folder that it fetches."""

    files: tuple[Path, ...]
    fetch: str | None


@contextmanager
def packed(data: str | Path | None, dry_run: bool) -> Iterator[Upload]:
    """The checkout and data as they are now, so that later edits do not reach a run that restarts."""
    files = job.checkout_files()
    if isinstance(data, Path):
        files.update(job.data_files(data))
    with tempfile.TemporaryDirectory() as folder:
        script, tar = Path(folder, "worker.py"), Path(folder, "upload.tar")
        if not dry_run:
            script.write_bytes(Path(worker.__file__).read_bytes())
            with tarfile.open(tar, "w", dereference=True) as archive:
                for name, path in files.items():
                    archive.add(path, name)
        yield Upload((script, tar), data if isinstance(data, str) else None)


@dataclass(frozen=True)
class Slice:
    name: str
    place: tuple[str, ...]
    dry_run: bool

    def resource(self) -> Resource:
        # Unlike `describe`, a listing tells a missing resource from a failed request.
        for found in json.loads(self._gcloud("queued-resources", "list", "--format=json", capture=True) or "[]"):
            if found["name"].rpartition("/")[2] == self.name:
                state = found["state"]
                return Resource(
                    state["state"],
                    found["tpu"]["nodeSpec"][0]["node"].get("acceleratorType", ""),
                    state.get("stateInitiator") == "USER",
                    state.get("failedData", {}).get("error", {}).get("message", ""),
                )
        return Resource()

    def request(self, request: Request) -> None:
        """Queues the slice, in place of one that has ended. One that is queued or active stays."""
        found, wanted = self.resource(), request.topology
        while found.state in ("SUSPENDING", "DELETING"):
            time.sleep(POLL_SECONDS)
            found = self.resource()
        if found.state in ENDED:
            self.delete()
        elif found.state != "ABSENT":
            if found.accelerator != wanted.accelerator:
                raise ValueError(f"{self.name} exists as {found.accelerator}: delete it, or choose another name")
            return
        kind = (f"--accelerator-type={wanted.accelerator}", f"--runtime-version={wanted.runtime}")
        self._gcloud("queued-resources", "create", self.name, f"--node-id={self.name}", *kind, *request.flags)

    def wait(self) -> Resource:
        """Waits until the slice is active, or never will be."""
        last = None
        while (found := self.resource()).state not in ("ACTIVE", "ABSENT", "DELETING", *ENDED):
            if found.state != last:
                job.say(f"{self.name} is {found.state}")
            last = found.state
            time.sleep(POLL_SECONDS)
        return found

    def delete(self) -> None:
        self._gcloud("queued-resources", "delete", self.name, "--force")

    def install(self, upload: Upload) -> None:
        self._ssh(f"mkdir -p -m 700 {worker.FOLDER}")
        self._send(*upload.files)
        self._ssh(_worker("install", *([f"--data={upload.fetch}"] if upload.fetch else [])))

    def start(self, task: job.Job) -> str:
        """Starts the job on every worker, and returns the name of this attempt."""
        attempt = uuid.uuid4().hex[:12]
        if task.env:
            # As a file, because a command line shows in process lists and in gcloud's logs.
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "env.json")
                path.touch(mode=0o600)
                path.write_text(json.dumps(task.env))
                self._send(path)
        command = _worker("start", f"--attempt={attempt}", *["--with-env"] * bool(task.env), "--", *task.arguments)
        self._ssh(_if_installed(command, "echo 'cegrpo is not installed: run `install` first' >&2; exit 1"))
        return attempt

    def stop(self, wait: float, *, kill: bool, for_good: bool) -> None:
        command = _worker("stop", f"--wait={wait:g}", *["--kill"] * kill, *["--for-good"] * for_good)
        self._ssh(_if_installed(command, "true"))

    def reports(self) -> list[Report]:
        output = self._ssh(_if_installed(_worker("report"), f"echo '{worker.REPORT}{{}}'"), capture=True)
        lines = [line for line in output.splitlines() if line.startswith(worker.REPORT)]
        if not lines and not self.dry_run:
            raise job.ToolError(f"no worker of {self.name} answered")
        reports = [Report(**json.loads(line[len(worker.REPORT) :])) for line in lines]
        return sorted(reports, key=lambda report: (len(report.host), report.host))

    def logs(self, workers: str, lines: int, follow: bool) -> None:
        # A worker's host name ends in its number.
        tail = f"tail -n {lines} {'-F ' * follow}{worker.FOLDER}/log"
        self._ssh(f'set -o pipefail; {tail} | sed -u "s/^/[${{HOSTNAME##*-}}] /"', workers=workers)

    def _send(self, *paths: Path) -> None:
        options = (f"--scp-flag={option}" for option in _SSH_OPTIONS)
        self._gcloud("tpu-vm", "scp", *map(str, paths), f"{self.name}:{worker.FOLDER}/", "--worker=all", *options)

    def _ssh(self, command: str, workers: str = "all", capture: bool = False) -> str:
        flags = (f"--worker={workers}", *(f"--ssh-flag={option}" for option in _SSH_OPTIONS), f"--command={command}")
        return self._gcloud("tpu-vm", "ssh", self.name, *flags, capture=capture)

    def _gcloud(self, *words: str, capture: bool = False) -> str:
        command = ["gcloud", "compute", "tpus", *words, *self.place, "--quiet"]
        return job.call(command, dry_run=self.dry_run, capture=capture)


def _worker(*arguments: str) -> str:
    return shlex.join(["python3", _WORKER, *arguments])


def _if_installed(command: str, otherwise: str) -> str:
    return f"if test -f {_WORKER}; then {command}; else {otherwise}; fi"
