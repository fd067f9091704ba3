"""No program runs a collective on part of the mesh, which libtpu refuses on v6e.

A run on two hosts is in test_two_hosts.py.
"""

import contextlib

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding

from cegrpo.stages.setup import Setup
from flaxvlm.sharding import mesh_of
from lowered import lowered, on_part_of_the_mesh
from stand_ins import config_of


@contextlib.contextmanager
def writing_programs(folder):
    jax.config.update("jax_dump_ir_to", str(folder))
    try:
        yield
    finally:
        jax.config.update("jax_dump_ir_to", "")


def test_a_sum_over_one_hosts_devices_is_caught(tmp_path):
    def planted(array):
        return array.sum()

    half = NamedSharding(mesh_of(jax.devices()[:2], (1, 2, 1)), jax.P("fsdp"))
    with writing_programs(tmp_path):
        jax.jit(planted)(jax.device_put(np.ones(8), half))
    assert on_part_of_the_mesh(tmp_path) == ["jit_planted"]


@pytest.mark.slow
def test_the_checks_of_the_kernels_span_all_devices(tiny_folder, tmp_path):
    config = config_of("smoke", {"model.source": str(tiny_folder), "sampler.tensor": 2})
    setup = Setup.here(config)
    with writing_programs(tmp_path):
        setup.sequence_error(), setup.paged_error()
    assert ("jit_compare", 4) in lowered(tmp_path) and on_part_of_the_mesh(tmp_path) == []
