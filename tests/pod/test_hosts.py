import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
from jax._src.clusters import ClusterEnv, cloud_tpu_cluster

from cegrpo.cli.main import _explain
from cegrpo.config.keys import defaults
from cegrpo.runtime import multihost, startup
from cegrpo.stages.loop import Batches
from commands import pod

slow = pytest.mark.slow


def on_each_host(monkeypatch, count, function):
    results = []
    for index in range(count):
        monkeypatch.setattr(multihost, "_pod", multihost._Pod(index, count))
        results.append(function())
    return results


def test_work_is_shared_by_its_cost(monkeypatch):
    costs = [100, 100, 100, 30, 100, 70, 40, 60]
    shares = on_each_host(monkeypatch, 2, lambda: multihost.local_indices(costs))
    assert sorted(shares[0] + shares[1]) == list(range(8))
    assert [sum(costs[item] for item in share) for share in shares] == [300, 300]


def test_each_host_reads_only_its_share_of_the_same_batch(monkeypatch):
    class Rows(list):
        def __getitem__(self, index):
            read.append(index)
            return super().__getitem__(index)

    settings, read = defaults().sft, []
    settings.batch_size = 7
    plan = Batches.of(Rows(range(20)), settings, seed=0)
    whole = plan.local_batch(3)
    read.clear()
    shares = on_each_host(monkeypatch, 3, lambda: plan.local_batch(3))
    assert [len(share) for share in shares] == [3, 2, 2]
    assert shares[0] | shares[1] | shares[2] == whole
    assert len(read) == 7


@pytest.mark.parametrize(
    ("variables", "has_tpu", "expected"),
    [
        pytest.param({}, False, None, id="laptop"),
        pytest.param({"SLURM_NTASKS": "8"}, False, None, id="a job array"),
        pytest.param({}, True, {}, id="TPU VM"),
        pytest.param({"JAX_PLATFORMS": "cpu"}, True, None, id="TPU VM's CPU"),
        pytest.param({"TPU_WORKER_HOSTNAMES": "a,b", "TPU_SKIP_MDS_QUERY": "true"}, True, {}, id="GKE"),
        pytest.param({"TPU_WORKER_HOSTNAMES": "localhost", "TPU_SKIP_MDS_QUERY": "1"}, True, None, id="Colab"),
        pytest.param({"TPU_PROCESS_ADDRESSES": "a:1,b:1", "TPU_SKIP_MDS_QUERY": "1"}, True, {}, id="GKE, with ports"),
        pytest.param({"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, True, {}, id="two slices of a host"),
        pytest.param({"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "1"}, True, None, id="one slice of a host"),
        pytest.param({"JAX_COORDINATOR_ADDRESS": "first:1"}, False, {}, id="Slurm"),
    ],
)
def test_hosts_are_looked_for_only_where_there_may_be_some(variables, has_tpu, expected):
    assert startup.cluster_settings(variables, has_tpu) == expected


@pytest.mark.parametrize("on_gke", [True, False], ids=["GKE", "TPU VM"])
def test_jax_numbers_the_hosts_of_all_slices(on_gke, monkeypatch):
    """The second host of the last of three slices."""
    slices = {"MEGASCALE_NUM_SLICES": "3", "MEGASCALE_SLICE_ID": "2", "MEGASCALE_COORDINATOR_ADDRESS": "127.0.0.1:8080"}
    variables = slices | {"TPU_WORKER_HOSTNAMES": "e,f", "TPU_WORKER_ID": "1"} if on_gke else {}
    metadata = {
        "tpu-env": "\n".join(f"{key}: '{value}'" for key, value in slices.items()),
        "worker-network-endpoints": "e,f",
        "agent-worker-number": "1",
    }
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(cloud_tpu_cluster, "running_in_cloud_tpu_vm", True)
    monkeypatch.setattr(cloud_tpu_cluster, "get_metadata", lambda key: (metadata[key], 200))
    assert startup.cluster_settings(variables, has_tpu=True) == {}
    found = ClusterEnv.auto_detect_unset_distributed_params(None, None, None, None, None, initialization_timeout=1)
    assert found[:3] == ("127.0.0.1:8482", 6, 5)


def test_the_compilation_cache_is_on_unless_the_user_has_a_say(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path)})
    startup.set_environment()
    assert os.environ["JAX_COMPILATION_CACHE_DIR"] == str(tmp_path / "cegrpo" / "jax")
    monkeypatch.setattr(os, "environ", {"JAX_COMPILATION_CACHE_DIR": ""})
    startup.set_environment()
    assert os.environ["JAX_COMPILATION_CACHE_DIR"] == ""


@pytest.mark.parametrize(
    ("scene", "status", "message"),
    [
        ("stop", 143, "stopped by SIGTERM"),
        pytest.param(
            "hang alone", 75, "Host 1 did not come to the next step within hosts.timeout_seconds=3", marks=slow
        ),
        pytest.param("hang together", 75, "the update took over hosts.timeout_seconds=3", marks=slow),
        pytest.param("fail", 75, "Host 1 ended the run: its disk is gone", marks=slow),
        pytest.param("differ", 1, "Hosts 0 and 1 differ in their configs", marks=slow),
        pytest.param("own folders", 1, "is not shared by all hosts", marks=slow),
    ],
)
def test_the_first_host_ends_with_a_message_when_the_second_goes_wrong(scene, status, message, tmp_path):
    command = [sys.executable, Path(__file__).with_name("meet.py"), scene, tmp_path]
    first, second = (
        subprocess.Popen(command, env=os.environ | own, stderr=subprocess.PIPE, text=True) for own in pod(2, 1)
    )
    with first, second:
        try:
            said = first.communicate(timeout=200)[1]
        finally:
            first.kill()
            second.kill()
    assert message in said
    assert first.returncode == status


def caused_by(cause):
    error = OSError("Cannot go on")
    error.__cause__ = cause
    return error


def refused(status):
    error = OSError("The server said no")
    error.response = types.SimpleNamespace(status_code=status)
    return error


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (caused_by(refused(429)), 75),
        (caused_by(refused(503)), 75),
        (caused_by(refused(404)), 1),
        (caused_by(multihost.HostLost()), 75),
        (caused_by(TimeoutError()), 75),
        (RuntimeError("UNAVAILABLE: a peer went away"), 75),
        (RuntimeError("INTERNAL: the compiler failed"), 1),
        (OSError(28, "No space left on device"), 1),
    ],
)
def test_only_a_fault_that_may_pass_asks_for_another_try(error, status):
    assert _explain(error, with_traceback=False) == status
