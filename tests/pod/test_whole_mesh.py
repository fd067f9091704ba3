"""No program runs a collective on part of the mesh, which libtpu refuses on v6e.

JAX writes out each program that it lowers. The partitioner adds most collectives only later, so any program for several
devices is taken to have some.
"""

import contextlib
import re

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding

from cegrpo.stages.setup import Setup
from commands import pod
from flaxvlm.sharding import mesh_of
from stand_ins import config_of


def lowered(folder):
    """The name of each program that was written there, with its number of devices."""
    header = r"module @(\S+) attributes .*mhlo.num_partitions = (\d+).*mhlo.num_replicas = (\d+)"
    found = [re.search(header, file.read_text()) for file in folder.glob("*_compile.mlir")]
    return {(name, int(partitions) * int(replicas)) for name, partitions, replicas in (each.groups() for each in found)}


def on_part_of_the_mesh(folder):
    return sorted(name for name, devices in lowered(folder) if devices not in (1, 4))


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
def test_a_run_and_its_export_on_two_hosts_span_all_devices(cli, tmp_path):
    flags = ["--config=smoke", "--config.sft.steps=1", "--config.rl.steps=1", "--config.rl.prefix_share=0"]
    flags += ["--config.data.validation=", "--config.rl.batch_size=2", "--config.sampler.tensor=2"]
    flags += [f"--config.data.limit.{split}=4" for split in ("sft", "rl", "test")]
    for command in (["run", *flags], ["export"]):
        processes = [
            cli.start(
                *command, f"--workdir={tmp_path / 'run'}", JAX_DUMP_IR_TO=str(tmp_path / f"{command[0]}{host}"), **own
            )
            for host, own in enumerate(pod(hosts=2, devices=2))
        ]
        try:
            for process in processes:
                cli.finish(process)
        finally:
            for process in processes:
                process.kill()
    for host in range(2):
        run, export = tmp_path / f"run{host}", tmp_path / f"export{host}"
        names = ("run_tower", "reshard", "prefill", "decode", "accumulate", "update", "_gathered")
        assert {(f"jit_{name}", 4) for name in names} <= lowered(run) | lowered(export)
        assert on_part_of_the_mesh(run) == on_part_of_the_mesh(export) == []


@pytest.mark.slow
def test_the_checks_of_the_kernels_span_all_devices(tiny_folder, tmp_path):
    config = config_of("smoke", {"model.source": str(tiny_folder), "sampler.tensor": 2})
    setup = Setup.here(config)
    with writing_programs(tmp_path):
        setup.sequence_error(), setup.paged_error()
    assert ("jit_compare", 4) in lowered(tmp_path) and on_part_of_the_mesh(tmp_path) == []
