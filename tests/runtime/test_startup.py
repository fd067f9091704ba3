from unittest import mock

import pytest

from cegrpo.runtime import startup
from cegrpo.runtime.errors import UserError


@pytest.mark.parametrize(
    ("chip", "platforms", "changed"), [(None, "", True), ("tpu", "", False), ("gpu", "", False), ("tpu", "cpu", True)]
)
def test_the_allocator_is_changed_only_for_a_run_on_the_cpu(chip, platforms, changed, monkeypatch):
    monkeypatch.setattr(startup, "_has_tpu", lambda: chip == "tpu")
    monkeypatch.setattr(startup, "_has_gpu", lambda: chip == "gpu")
    monkeypatch.setenv("JAX_PLATFORMS", platforms)
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", "2.36"))
    monkeypatch.setattr("ctypes.CDLL", load := mock.Mock())
    startup.keep_freed_memory()
    assert load.return_value.mallopt.called == changed


@pytest.mark.parametrize(("count", "index"), [("two", "0"), ("2", ""), ("2", "2")])
def test_a_hosts_number_must_be_among_the_hosts(count, index):
    variables = {"JAX_COORDINATOR_ADDRESS": "127.0.0.1:1", "JAX_NUM_PROCESSES": count, "JAX_PROCESS_ID": index}
    with pytest.raises(UserError, match="JAX_PROCESS_ID"):
        startup.cluster_settings(variables, has_tpu=False)
