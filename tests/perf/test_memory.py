"""How the benchmarks count the memory of device arrays."""

import gc

import jax
import jax.numpy as jnp

from perf.ours import live_bytes


def test_views_into_a_stack_add_nothing_and_a_copy_adds_its_size():
    stack = jnp.ones((3, 1024))
    gc.collect()
    before = live_bytes()
    views = jax.device_put(list(jax.device_get(stack)), jax.devices()[0], may_alias=True)
    assert live_bytes() == before
    copy = views[1].copy()
    assert live_bytes() == before + copy.nbytes
