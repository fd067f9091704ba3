"""Runs the command line in new processes, and compares what runs leave behind."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile

import numpy as np
import orbax.checkpoint as ocp

from cegrpo.runtime.workdir import Workdir
from cegrpo.training.checkpoints import saved_step


class Commands:
    """Each process has one CPU device, as on a laptop, unless told otherwise. All share what they compile."""

    def __init__(self, cache):
        self._own = {"JAX_NUM_CPU_DEVICES": "1", "JAX_COMPILATION_CACHE_DIR": str(cache)}

    def __call__(self, *arguments, status=0, **variables):
        """What the command prints."""
        return self.finish(self.start(*arguments, **variables), status)

    def start(self, *arguments, **variables):
        command = [sys.executable, "-P", "-m", "cegrpo", *map(str, arguments), "--json"]  # -P: the installed one.
        environment = os.environ | self._own | variables
        errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=errors)
        process.errors = errors
        return process

    def finish(self, process, status=0):
        try:
            output, _ = process.communicate(timeout=1500)
        finally:
            process.kill()
        with process.errors as errors:
            errors.seek(0)
            process.said = errors.read()
        assert process.returncode == status, process.said
        return json.loads(output.splitlines()[-1]) if output.strip().endswith(b"}") else None


def pod(hosts, devices):
    """Each host's variables, for a pod on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    shared = dict.fromkeys(("JAX_COORDINATOR_ADDRESS", "JAX_COORDINATOR_BIND_ADDRESS"), address)
    shared |= {"JAX_NUM_PROCESSES": str(hosts), "JAX_NUM_CPU_DEVICES": str(devices)}
    return [shared | {"JAX_PROCESS_ID": str(host)} for host in range(hosts)]


def before_rl(smoke, destination):
    shutil.copytree(smoke, destination)
    shutil.rmtree(destination / "checkpoints" / "rl")
    summary = Workdir(destination).summary()
    del summary["rl"]
    Workdir(destination).write_json("finished.json", {"sft": Workdir(smoke).read_json("finished.json")["sft"]})
    Workdir(destination).write_json("summary.json", summary)
    return destination


def untimed(path, leaving_out=("validation",)):
    rows = Workdir(path).metrics()
    return [
        {key: value for key, value in row.items() if not key.startswith(("seconds", "speed", *leaving_out))}
        for row in rows
    ]


def saved_arrays(path, stage, which="latest"):
    """By name, read with Orbax alone."""
    folder = path / "checkpoints" / stage / which
    folder, reader = folder / str(saved_step(folder)) / "arrays", ocp.PyTreeCheckpointer()
    names = reader.metadata(folder).item_metadata.tree
    return reader.restore(folder, restore_args={name: ocp.RestoreArgs(restore_type=np.ndarray) for name in names})
