"""A few minutes' check of a new slice or GPU, on the config's own model and programs. It needs no data."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator

import jax
import numpy as np
from jax.sharding import NamedSharding
from ml_collections import ConfigDict

from cegrpo.playground.problems import problems
from cegrpo.runtime import files, lock, multihost
from cegrpo.runtime.errors import DataError
from cegrpo.runtime.workdir import Workdir
from cegrpo.sampling.sampler import Sampler
from cegrpo.stages.kernel_checks import LIMITS
from cegrpo.stages.opening import require_shared
from cegrpo.stages.settings import rl_params
from cegrpo.stages.setup import Setup
from cegrpo.stages.update import train_step
from cegrpo.tasks.sandbox import Sandbox, SandboxError
from cegrpo.training.checkpoints import Checkpoints
from cegrpo.training.losses import LossConfig
from cegrpo.types import Branch, Request, Tree, Trunk
from flaxvlm.attention import usable_kernels

NEW_TOKENS = 128
GAP_LIMITS = {"float32": 1e-3, "bfloat16": 5e-2}  # Of the mean gap in log-probability.


@dataclasses.dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


def checks(config: ConfigDict, workdir: str) -> Iterator[Check]:
    """Cheapest first. Each holds for all hosts."""
    setup = Setup.here(config)
    yield _storage(setup, workdir)
    yield _sandbox(config)
    yield from _kernels(setup)
    with setup.precision():
        yield from _sampler_and_trainer(setup)


def _storage(setup: Setup, workdir: str) -> Check:
    """Takes a folder, and saves and restores an array that spans all chips."""
    place = files.locate(workdir) / "selftest"
    with lock.held(place) if multihost.is_main() else contextlib.nullcontext():
        require_shared(Workdir(place, writes=multihost.is_main()))
        values = np.arange(setup.mesh.size * 1024, dtype=np.float32)
        sharding = NamedSharding(setup.mesh, jax.P(setup.mesh.axis_names))
        tree = {"values": jax.make_array_from_callback(values.shape, sharding, values.__getitem__)}
        with Checkpoints(place / "probe") as checkpoints:
            checkpoints.save((checkpoints.step or 0) + 1, tree)
            shards = checkpoints.restore(tree)["values"].addressable_shards
        same = all(multihost.allgather(all(np.array_equal(s.data, values[s.index]) for s in shards), "reading back"))
    return Check("storage", same, f"a checkpoint in {place} came back {'whole' if same else 'changed'}")


def _sandbox(config: ConfigDict) -> Check:
    try:
        with Sandbox(**config.sandbox.to_dict() | {"workers": 1}):
            fault = ""
    except SandboxError as error:
        fault = str(error)
    fault = max(multihost.allgather(fault, "testing the sandbox"))
    return Check("sandbox", not fault, fault or "a known program ran in it")


def _kernels(setup: Setup) -> Iterator[Check]:
    """Each that is not plain XLA against that, in the run's dtype and, if the kernel takes it, in float32."""
    takes_float32 = setup.policy.kernel in usable_kernels(jax.devices()[0], "float32")
    for name, kernel, error_of, exact in (
        ("kernel", setup.policy.kernel, setup.sequence_error, takes_float32),
        ("paged kernel", setup.sampler_kernel, setup.paged_error, True),
    ):
        if kernel == "xla":
            yield Check(name, True, "it is plain XLA, so there is nothing to compare")
            continue
        errors = {
            dtype: error_of(dtype) for dtype in sorted({setup.dtype.name, "float32" if exact else setup.dtype.name})
        }
        detail = ", ".join(f"{error:.1e} in {dtype} (limit {LIMITS[dtype]:g})" for dtype, error in errors.items())
        passed = all(error <= LIMITS[dtype] for dtype, error in errors.items())
        yield Check(name, passed, f"{kernel} differs from plain XLA by {detail}")


def _sampler_and_trainer(setup: Setup) -> Iterator[Check]:
    """Samples groups on generated diagrams, and takes a step of size 0 on them: twice, as the first time compiles."""
    rl, params, trainer = setup.config.rl, rl_params(setup.config), setup.trainer(setup.processor.tokenizer.allowed)
    slots_on_host = setup.slots // setup.hosts
    trunks = setup.encoder().encode(problems("test", max(slots_on_host // rl.group_size, 1)))
    requests = [Request(t, rl.group_size, (i,), NEW_TOKENS) for i, t in enumerate(trunks) if isinstance(t, Trunk)]
    if not requests:
        raise DataError(f"The self-test's problems do not fit this config: {trunks[0]}")
    state = trainer.start(setup.load_policy())
    for _ in range(2):
        start = time.perf_counter()
        groups = Sampler(state.policy, setup.processor.tokenizer, setup.sampler_config, setup.dtype).sample(
            requests, params
        )
        generated = sum(multihost.allgather(sum(len(c.ids) for group in groups for c in group), "counting the tokens"))
        middle = time.perf_counter()
        trees = [Tree(g[0].trunk, tuple(Branch(c.ids, 1 / generated, c.logprobs) for c in g)) for g in groups]
        state, metrics = train_step(trainer, state, trees, LossConfig(rl.temperature, (rl.clip_low, rl.clip_high)), 0.0)
        end = time.perf_counter()

    mean, limit = metrics["logprob_gap/mean"], GAP_LIMITS[setup.dtype.name]
    gap = f"{mean:.1e} on average (limit {limit:g}) and {metrics['logprob_gap/max']:.1e} at most"
    yield Check(
        "gap", mean <= limit, f"in {setup.dtype}, the sampler's and the trainer's log-probabilities differ by {gap}"
    )
    yield Check("gradient", metrics["updates"] == 1, f"its norm is {metrics['grad_norm']:.3g}")
    rates = (
        f"{generated / (middle - start):,.0f} tokens a second sampled, and {generated / (end - middle):,.0f} trained"
    )
    yield Check("throughput", True, f"{rates} in rows {metrics['tokens/real_share']:.0%} full; measured, not judged")
