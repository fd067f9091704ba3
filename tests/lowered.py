"""Reads the programs that JAX wrote out as it lowered them, on a mesh of four devices.

The partitioner adds most collectives only later, so any program for several devices is taken to have some.
"""

import re


def lowered(folder):
    """The name of each program that was written there, with its number of devices."""
    header = r"module @(\S+) attributes .*mhlo.num_partitions = (\d+).*mhlo.num_replicas = (\d+)"
    found = [re.search(header, file.read_text()) for file in folder.glob("*_compile.mlir")]
    return {(name, int(partitions) * int(replicas)) for name, partitions, replicas in (each.groups() for each in found)}


def on_part_of_the_mesh(folder):
    return sorted(name for name, devices in lowered(folder) if devices not in (1, 4))
