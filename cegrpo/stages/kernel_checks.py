"""Compares attention kernels with plain XLA, on the devices and with the heads that a run will use."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from cegrpo.runtime import multihost
from cegrpo.runtime.errors import UserError
from cegrpo.sampling.attention import paged_attention
from cegrpo.sampling.config import SamplerConfig
from cegrpo.sampling.kv_cache import KVCache, PageTable
from flaxvlm.attention import attention
from flaxvlm.decoder import DecoderConfig
from flaxvlm.sharding import partition, shard_count

LIMITS = {"float32": 1e-3, "bfloat16": 4e-2}  # Of the worst error, as a share of the result's scale.
LENGTH = 2000  # Blocks of 512 are then full, partial and empty, and the last is padded.
log = logging.getLogger(__name__)


class KernelError(UserError):
    """A kernel that the user asked for by name does not work here."""


def checked(key: str, kernel: str, asked_for: bool, error_of: Callable[[], float], dtype: DTypeLike) -> str:
    """`kernel` if it compiles and agrees with XLA on all hosts. If not, `xla`, or an error if it was `asked_for`."""
    limit = LIMITS[jnp.dtype(dtype).name]
    try:
        with multihost.barrier(f"checking the {kernel} kernel"):
            error = error_of()
        fault = "" if error <= limit else f"differs from plain XLA by {error:.1e} of its scale (limit {limit:g})"
    except (multihost.Stopped, multihost.HostLost):
        raise
    except Exception as failure:  # Pallas, Mosaic and XLA have no kind of error in common.
        fault = f"failed to compile or run: {type(failure).__name__}: {str(failure)[:300]}"
    fault = max(multihost.allgather(fault, f"comparing the checks of the {kernel} kernel"))
    if fault and asked_for:
        raise KernelError(f"{key}={kernel} {fault}. Use {key}=xla")
    if fault:
        log.warning("The %s kernel %s. Going on with %s=xla, which is slower", kernel, fault, key)
    return "xla" if fault else kernel


def sequence_error(
    kernel: str, mesh: Mesh, dtype: DTypeLike, config: DecoderConfig, tower_heads: tuple[int, int]
) -> float:
    """In value and gradient, with the decoder's heads on a tree and the tower's on an image."""
    index, rows, rng = np.arange(LENGTH, dtype=np.int32), shard_count(mesh, "batch"), np.random.default_rng(0)
    tree = np.select([index < 512, index < 1100, index < 1900], [1900, 1100, 1900], index + 1), None
    image = np.where(index < 1300, 1300, index + 1), np.where(index < 1300, 0, index)
    cases: list[tuple[Any, ...]] = [
        (config.heads, config.kv_heads, config.head_dim, tree),
        (tower_heads[0], *tower_heads, image),
    ]

    def value_and_gradient(name: str, q: Any, k: Any, v: Any, cotangent: Any, end: Any, begin: Any) -> Any:
        out, backward = jax.vjp(lambda q, k, v: attention(q, k, v, end, begin, name), q, k, v)
        return out, *backward(cotangent)

    errors = []
    for heads, kv_heads, dim, intervals in cases:
        row = [rng.standard_normal((1, LENGTH, n, dim)).astype(dtype) for n in (heads, kv_heads, kv_heads, heads)]
        row += jax.tree.map(lambda array: array[None], intervals)
        errors.append(_error(value_and_gradient, kernel, mesh, dtype, _repeated(row, mesh, rows, "batch")))
    return float(np.max(errors))


def paged_error(mesh: Mesh, dtype: DTypeLike, config: DecoderConfig, sizes: SamplerConfig, branches: int) -> float:
    """On the mesh for decoding, with full, partly filled and shared pages, and slots that have ended."""
    rng, size, slots = np.random.default_rng(0), sizes.page_tokens, 2 * branches
    own_length = rng.integers(0, 6 * size, slots, np.int32)
    table = PageTable(
        trunk_pages=np.array([[0, 1, 2, 3, 4, 5], [0, 1, 0, 0, 0, 0]], np.int32),
        trunk_filled=np.array([[size, size, 3, size, size, size - 1], [size, size // 2, 0, 0, 0, 0]], np.int32),
        members=np.arange(slots, dtype=np.int32).reshape(branches, 2).T,
        group=np.arange(slots, dtype=np.int32) % 2,
        member=np.arange(slots, dtype=np.int32) // 2,
        own_pages=rng.integers(6, 16, (slots, 6), np.int32),
        own_length=own_length,
    )
    live, replicas = np.arange(slots) != 2, shard_count(mesh, "batch")
    pools = rng.standard_normal((2, 2, 16, config.kv_heads, size, config.head_dim), np.float32).astype(dtype)
    new = [
        rng.standard_normal((slots, sizes.queries, heads, config.head_dim)).astype(dtype)
        for heads in (config.heads, config.kv_heads, config.kv_heads)
    ]

    def attend(name: str, cache: KVCache, table: PageTable, live: Any, q: Any, k: Any, v: Any) -> Any:
        return jnp.where(live[:, None, None, None], paged_attention(cache, table, live, name)(jnp.int32(1), q, k, v), 0)

    cache = _repeated(KVCache(*pools), mesh, replicas, None, "batch", "heads")
    return _error(attend, "pallas", mesh, dtype, [cache, *_repeated([table, live, *new], mesh, replicas, "batch")])


def _error(function: Callable[..., Any], kernel: str, mesh: Mesh, dtype: DTypeLike, arguments: Any) -> float:
    """The largest difference between `function(kernel, ...)` and `function("xla", ...)`, over the latter's scale."""
    # On a GPU, XLA would spend minutes trying out its own matmul kernels.
    options = {"xla_gpu_enable_triton_gemm": False} if mesh.devices.flat[0].platform == "gpu" else None

    @functools.partial(jax.jit, compiler_options=options)
    def compare(*arguments: Any) -> jax.Array:
        got, wanted = (jax.tree.leaves(function(name, *arguments)) for name in (kernel, "xla"))
        errors = [jnp.abs(a.astype(jnp.float32) - b).max() / jnp.abs(b).max() for a, b in zip(got, wanted, strict=True)]
        finite = jnp.stack([jnp.isfinite(array).all() for array in got]).all()  # A maximum may pass over a NaN.
        return jnp.where(finite, jnp.stack(errors).max(), jnp.inf)

    with jax.set_mesh(mesh), jax.default_matmul_precision("highest" if jnp.dtype(dtype) == jnp.float32 else None):
        return float(compare(*arguments))


def _repeated(tree: Any, mesh: Mesh, count: int, *axes: str | None) -> Any:
    """On the mesh, with a copy of each array for each of the `count` shards of a batch."""
    axis = axes.index("batch")

    def place(array: np.ndarray) -> jax.Array:
        shape = (*array.shape[:axis], count * array.shape[axis], *array.shape[axis + 1 :])
        sharding = NamedSharding(mesh, partition(mesh, shape, axes))

        def part(index: Any) -> np.ndarray:
            return array[*index[:axis], :, *index[axis + 1 :]]

        return jax.make_array_from_callback(shape, sharding, part)

    return jax.tree.map(place, tree)
