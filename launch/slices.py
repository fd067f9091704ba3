"""A run's TPU slices and their workers, through gcloud.

One queued resource holds them all. Each slice is a node: NAME if it is alone, and otherwise NAME-0, NAME-1 and so on.
"""

from __future__ import annotations

import json
import shlex
import tarfile
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import job
import worker

POLL_SECONDS = 30.0
SAVE_SECONDS = 600.0
ENDED = ("SUSPENDING", "SUSPENDED", "FAILED", "PREEMPTED")

_WORKER = f"{worker.FOLDER}/worker.py"
# Without these, ssh to a preempted worker hangs.
_SSH_OPTIONS = ("-oConnectTimeout=30", "-oServerAliveInterval=30")


@dataclass(frozen=True)
class Request:
    topology: job.Topology
    flags: tuple[str, ...]


@dataclass(frozen=True)
class Resource:
    """A queued resource. The state is the API's, or ABSENT, or PREEMPTED if it is active but has lost a slice."""

    state: str = "ABSENT"
    accelerator: str = ""
    by_user: bool = False
    error: str = ""
    count: int = 1  # Of slices.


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
class Slices:
    name: str
    place: tuple[str, ...]
    dry_run: bool
    count: int = 1

    @property
    def nodes(self) -> list[str]:
        return _node_names(self.name, self.count)

    def resource(self) -> Resource:
        # Unlike `describe`, a listing tells a missing resource from a failed request.
        found = self._list("queued-resources").get(self.name)
        if found is None:
            return Resource()
        state, spec = found["state"], found["tpu"]["nodeSpec"][0]
        resource = Resource(
            state["state"],
            spec["node"].get("acceleratorType", ""),
            state.get("stateInitiator") == "USER",
            state.get("failedData", {}).get("error", {}).get("message", ""),
            spec.get("multisliceParams", {}).get("nodeCount", 1),
        )
        if resource.state == "ACTIVE" and resource.count > 1:
            # The other slices are of no use without it, and are billed.
            nodes = self._list("tpu-vm")
            for node in _node_names(self.name, resource.count):
                if nodes.get(node, {}).get("state") in ("PREEMPTED", "TERMINATED"):
                    return replace(resource, state="PREEMPTED", by_user=False, error=f"It has lost {node}")
        return resource

    def request(self, request: Request) -> None:
        """Queues the slices, in place of any that have ended. Those that are queued or active stay."""
        found, wanted = self.resource(), request.topology
        while found.state in ("SUSPENDING", "DELETING"):
            time.sleep(POLL_SECONDS)
            found = self.resource()
        if found.state in ENDED:
            self.delete()
        elif found.state != "ABSENT":
            if (found.accelerator, found.count) != (wanted.accelerator, self.count):
                shape = f"{found.accelerator} with --slices={found.count}"
                raise ValueError(f"{self.name} exists as {shape}: delete it, or choose another name")
            return
        kind = (f"--accelerator-type={wanted.accelerator}", f"--runtime-version={wanted.runtime}")
        if self.count == 1:
            nodes = [f"--node-id={self.name}"]
        else:
            nodes = [f"--node-count={self.count}", f"--node-prefix={self.name}"]
        self._gcloud("queued-resources", "create", self.name, *nodes, *kind, *request.flags)

    def wait(self) -> Resource:
        """Waits until the slices are active, or never will be."""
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
        """Every worker's, slice by slice."""
        outputs = self._ssh(_if_installed(_worker("report"), f"echo '{worker.REPORT}{{}}'"), capture=True)
        reports = []
        for node, output in outputs.items():
            lines = [line for line in output.splitlines() if line.startswith(worker.REPORT)]
            if not lines and not self.dry_run:
                raise job.ToolError(f"no worker of {node} answered")
            found = [Report(**json.loads(line[len(worker.REPORT) :])) for line in lines]
            for report in sorted(found, key=lambda report: (len(report.host), report.host)):
                reports.append(replace(report, host=f"{node}, {report.host}") if self.count > 1 else report)
        return reports

    def logs(self, workers: str, lines: int, follow: bool) -> None:
        tail = f"tail -n {lines} {'-F ' * follow}{worker.FOLDER}/log"

        def show(node: str) -> str:
            # A worker's host name ends in its number.
            label = (f"{node} " if self.count > 1 else "") + "${HOSTNAME##*-}"
            return self._ssh_to(node, f'set -o pipefail; {tail} | sed -u "s/^/[{label}] /"', workers)

        self._on_each_node(show)

    def _send(self, *paths: Path) -> None:
        flags = ("--worker=all", *(f"--scp-flag={option}" for option in _SSH_OPTIONS))
        self._on_each_node(
            lambda node: self._gcloud("tpu-vm", "scp", *map(str, paths), f"{node}:{worker.FOLDER}/", *flags)
        )

    def _ssh(self, command: str, capture: bool = False) -> dict[str, str]:
        return self._on_each_node(lambda node: self._ssh_to(node, command, "all", capture))

    def _ssh_to(self, node: str, command: str, workers: str, capture: bool = False) -> str:
        flags = (f"--worker={workers}", *(f"--ssh-flag={option}" for option in _SSH_OPTIONS), f"--command={command}")
        return self._gcloud("tpu-vm", "ssh", node, *flags, capture=capture)

    def _on_each_node(self, action: Callable[[str], str]) -> dict[str, str]:
        """Acts on all at once, since a log never ends and a stop waits. A node that fails keeps no other from it."""
        if self.count == 1 or self.dry_run:
            return {node: action(node) for node in self.nodes}
        with ThreadPoolExecutor(self.count) as pool:
            futures = {node: pool.submit(action, node) for node in self.nodes}
        for node, future in futures.items():
            if isinstance(error := future.exception(), job.ToolError):
                raise job.ToolError(f"on {node}, {error}")
        return {node: future.result() for node, future in futures.items()}

    def _list(self, kind: str) -> dict[str, dict]:
        """The zone's queued resources or nodes, by name."""
        listing = json.loads(self._gcloud(kind, "list", "--format=json", capture=True) or "[]")
        return {found["name"].rpartition("/")[2]: found for found in listing}

    def _gcloud(self, *words: str, capture: bool = False) -> str:
        command = ["gcloud", "compute", "tpus", *words, *self.place, "--quiet"]
        return job.call(command, dry_run=self.dry_run, capture=capture)


def _node_names(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}-{index}" for index in range(count)]


def _worker(*arguments: str) -> str:
    return shlex.join(["python3", _WORKER, *arguments])


def _if_installed(command: str, otherwise: str) -> str:
    return f"if test -f {_WORKER}; then {command}; else {otherwise}; fi"
