"""The device's own limits, as measured."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cegrpo.training import flops
from perf.cases import Job
from perf.timing import Result, timed


def limits(job: Job) -> Result:
    """The best of several ways to multiply large matrices, and to read an array that no cache holds."""
    device = jax.devices()[0]
    on_cpu = device.platform == "cpu"
    size, rows, dtype = (2048, 1 << 15, jnp.float32) if on_cpu else (8192, 1 << 17, jnp.bfloat16)
    matrix = jax.device_put(np.random.default_rng(0).standard_normal((size, size), np.float32).astype(dtype))
    large = jnp.ones((rows, size), dtype)
    multiplying = [_fastest(jax.jit(jnp.matmul), matrix, matrix)]
    reading = [_fastest(jax.jit(jnp.matmul), large, matrix[0]), _fastest(jax.jit(lambda x: x.max(1)), large)]
    if on_cpu:
        multiplying.append(_fastest(np.matmul, np.asarray(matrix), np.asarray(matrix)))
        reading.append(_fastest(np.matmul, np.asarray(large), np.asarray(matrix[0])))
    return {
        "device": device.device_kind,
        "flops_per_second": 2 * size**3 / min(multiplying),
        "bytes_per_second": large.nbytes / min(reading),
        "datasheet_flops_per_second": None if on_cpu else flops.peak(device),
    }


def _fastest(function: Callable[..., Any], *arrays: Any) -> float:
    """Several calls at a time, so that waiting for the device costs little."""

    def four() -> None:
        jax.block_until_ready([function(*arrays) for _ in range(4)])

    return min(timed(four)[0] for _ in range(3)) / 4
