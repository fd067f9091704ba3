"""Configs laid out on CPU devices that pose as a TPU slice."""

import functools

from jaxlib import xla_client

import cegrpo
from cegrpo.tools.fit.slices import Slice
from cegrpo.tools.fit.target import Target


@functools.cache
def _devices():
    """Of a client of their own, as the tests' JAX has started with four."""
    return xla_client.make_cpu_client(num_devices=64).devices()


def target_of(topology):
    chosen = Slice.named(topology)
    return Target(chosen, _devices()[: chosen.chips], compiles=False)


def config_of(name, changes=None):
    config = cegrpo.load_config(name)
    config.update_from_flattened_dict(changes or {})
    return config


def setup_of(name, topology, changes=None):
    return target_of(topology).setup(config_of(name, changes))
