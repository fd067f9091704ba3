"""A few minutes' check of a new slice or GPU, on the config's own model and programs. It needs no data."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from ml_collections import ConfigDict

import flaxvlm
from cegrpo import hosts, lease, paths
from cegrpo.data.problem import DataError
from cegrpo.generation import model_source
from cegrpo.playground.problems import problems
from cegrpo.progress import Progress
from cegrpo.reward.sandbox import Sandbox, SandboxError
from cegrpo.rig import Rig
from cegrpo.run_folder import RunFolder
from cegrpo.sampling.requests import Request
from cegrpo.sampling.sampler import Sampler
from cegrpo.training.checkpoints import Checkpoints
from cegrpo.training.rl import rollout_decoding
from cegrpo.training.step import Objective
from cegrpo.trees import Branch, Tree, Trunk
from flaxvlm import kernels
from flaxvlm.attention import attention, usable_kernels
from flaxvlm.prompt import Processor
from flaxvlm.sharding import by_rows

LENGTH, NEW_TOKENS = 2000, 128  # At that length, blocks of 512 are full, partial and empty, and the last is padded.
# The worst error of attention, as a share of the result's scale; and the mean gap in log-probability.
KERNEL_LIMITS = {"float32": 1e-3, "bfloat16": 4e-2}
GAP_LIMITS = {"float32": 1e-3, "bfloat16": 5e-2}


@dataclasses.dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


def checks(config: ConfigDict, workdir: str) -> Iterator[Check]:
    """Cheapest first. Each holds for all hosts."""
    processor = flaxvlm.load_processor(model_source(config.model.source), config.model.max_image_tokens)
    rig = Rig.here(config, processor)
    yield _storage(rig, workdir)
    yield _sandbox(config)
    yield _kernel(rig)
    with rig.precision():
        yield from _sampler_and_trainer(rig, processor)


def _storage(rig: Rig, workdir: str) -> Check:
    """Takes a folder, and saves and restores an array that spans all chips."""
    place = paths.locate(workdir) / "selftest"
    with lease.held(place) if hosts.leads() else contextlib.nullcontext():
        Progress(RunFolder(place, writes=hosts.leads()), rig.config).require_shared()
        values = np.arange(rig.mesh.size * 1024, dtype=np.float32)
        sharding = NamedSharding(rig.mesh, jax.P(rig.mesh.axis_names))
        tree = {"values": jax.make_array_from_callback(values.shape, sharding, values.__getitem__)}
        with Checkpoints(place / "probe") as checkpoints:
            checkpoints.save((checkpoints.step or 0) + 1, tree)
            shards = checkpoints.restore(tree)["values"].addressable_shards
        same = all(hosts.gather(all(np.array_equal(s.data, values[s.index]) for s in shards), "reading back"))
    return Check("storage", same, f"a checkpoint in {place} came back {'whole' if same else 'changed'}")


def _sandbox(config: ConfigDict) -> Check:
    try:
        with Sandbox(**config.sandbox.to_dict() | {"workers": 1}):
            fault = ""
    except SandboxError as error:
        fault = str(error)
    fault = max(hosts.gather(fault, "testing the sandbox"))
    return Check("sandbox", not fault, fault or "a known program ran in it")


def _kernel(rig: Rig) -> Check:
    """The decoder's heads on a tree and the ViT's on an image, in the run's dtype and, if it may, in float32."""
    kernel, config, index = rig.policy.kernel, rig.policy.decoder.config, np.arange(LENGTH, dtype=np.int32)
    tree = np.select([index < 512, index < 1100, index < 1900], [1900, 1100, 1900], index + 1), None
    image = np.where(index < 1300, 1300, index + 1), np.where(index < 1300, 0, index)
    cases: list[tuple[Any, ...]] = [
        (config.heads, config.kv_heads, config.head_dim, tree),
        (rig.tower.head_shape[0], *rig.tower.head_shape, image),
    ]
    rng, rows, results = np.random.default_rng(0), rig.host_mesh.size, {}
    device = rig.host_mesh.devices.flat[0]
    exact = {"float32"} if kernel in usable_kernels(device, "float32") else set()
    # On a GPU, XLA would spend minutes trying out its own matmul kernels for the dense side.
    options = {"xla_gpu_enable_triton_gemm": False} if device.platform == "gpu" else None
    error_of = jax.jit(functools.partial(_error, kernel=kernel), compiler_options=options)
    for dtype in sorted({rig.dtype.name} | exact):
        errors = []
        for heads, kv_heads, dim, intervals in cases:
            shapes = [(rows, LENGTH, count, dim) for count in (heads, kv_heads, kv_heads, heads)]
            arrays = [rng.standard_normal(shape).astype(jnp.dtype(dtype)) for shape in shapes]
            arrays += jax.tree.map(lambda row: np.tile(row, (rows, 1)), intervals)
            with jax.set_mesh(rig.host_mesh), jax.default_matmul_precision("highest" if dtype == "float32" else None):
                errors.append(float(error_of(*jax.device_put(arrays, by_rows(rig.host_mesh)))))
        results[dtype] = np.max(hosts.gather(errors, "testing the kernel"))
    detail = ", ".join(f"{error:.1e} in {dtype} (limit {KERNEL_LIMITS[dtype]:g})" for dtype, error in results.items())
    passed = all(error <= KERNEL_LIMITS[dtype] for dtype, error in results.items())
    return Check("kernel", passed, f"{kernel} differs from dense attention, in value or gradient, by {detail}")


def _error(q: Any, k: Any, v: Any, cotangent: Any, end: Any, begin: Any, kernel: str) -> jax.Array:
    out, backward = jax.vjp(lambda q, k, v: attention(q, k, v, end, begin, kernel), q, k, v)
    got = out, *backward(cotangent)
    with jax.default_matmul_precision("highest"):
        mask = kernels.visible(jnp.arange(LENGTH) if begin is None else begin, end)
        out, backward = jax.vjp(functools.partial(_dense, mask), *(x.astype(jnp.float32) for x in (q, k, v)))
        wanted = out, *backward(cotangent.astype(jnp.float32))
    return jnp.stack([jnp.abs(a - b).max() / jnp.abs(b).max() for a, b in zip(got, wanted, strict=True)]).max()


def _dense(mask: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.where(mask[:, None], scores, -jnp.inf)), v)


def _sampler_and_trainer(rig: Rig, processor: Processor) -> Iterator[Check]:
    """Samples groups on generated diagrams, and takes a step of size 0 on them: twice, as the first time compiles."""
    rl, decoding, trainer = rig.config.rl, rollout_decoding(rig.config), rig.trainer(processor.tokenizer.allowed)
    trunks = rig.prompter(processor).trunks(problems("test", max(rig.capacity.slots // rl.group_size, 1)))
    requests = [Request(t, rl.group_size, (i,), NEW_TOKENS) for i, t in enumerate(trunks) if isinstance(t, Trunk)]
    if not requests:
        raise DataError(f"The self-test's problems do not fit this config: {trunks[0]}")
    state = trainer.start(rig.load_policy())
    for _ in range(2):
        start = time.perf_counter()
        groups = Sampler(state.policy, processor.tokenizer, rig.rl_capacity, rig.dtype).sample(requests, decoding)
        generated = sum(hosts.gather(sum(len(c.ids) for group in groups for c in group), "counting the tokens"))
        middle = time.perf_counter()
        trees = [Tree(g[0].trunk, tuple(Branch(c.ids, 1 / generated, c.logprobs) for c in g)) for g in groups]
        state, metrics = trainer.step(state, trees, Objective(rl.temperature, (rl.clip_low, rl.clip_high)), 0.0)
        end = time.perf_counter()

    mean, limit = metrics["logprob_gap/mean"], GAP_LIMITS[rig.dtype.name]
    gap = f"{mean:.1e} on average (limit {limit:g}) and {metrics['logprob_gap/max']:.1e} at most"
    yield Check(
        "gap", mean <= limit, f"in {rig.dtype}, the sampler's and the trainer's log-probabilities differ by {gap}"
    )
    yield Check("gradient", metrics["updates"] == 1, f"its norm is {metrics['grad_norm']:.3g}")
    rates = (
        f"{generated / (middle - start):,.0f} tokens a second sampled, and {generated / (end - middle):,.0f} trained"
    )
    yield Check("throughput", True, f"{rates} in rows {metrics['tokens/real_share']:.0%} full; measured, not judged")
