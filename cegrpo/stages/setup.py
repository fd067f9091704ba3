"""A config laid out on devices. A run fills it with weights, and `cegrpo fit` compiles for it without any."""

import contextlib
import dataclasses
import functools
import logging
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from ml_collections import ConfigDict

from cegrpo.rollout.encoder import PromptEncoder, encode_prompt
from cegrpo.runtime import multihost
from cegrpo.runtime.errors import ConfigError
from cegrpo.runtime.workdir import Workdir
from cegrpo.sampling import memory
from cegrpo.sampling.config import SamplerConfig
from cegrpo.sampling.reshard import decoding_mesh, moving
from cegrpo.stages import kernel_checks, lora_tokens, settings
from cegrpo.stages.source import Source, open_source
from cegrpo.tasks.scorer import load_task
from cegrpo.tasks.task import Task
from cegrpo.training.step import Trainer, batch_shapes
from cegrpo.types import Problem
from flaxvlm import load_processor, lora
from flaxvlm.attention import has_bfloat16, usable_kernels
from flaxvlm.hf import abstract_model
from flaxvlm.model import LanguageModel, Model
from flaxvlm.params import abstract_sharded, merge, select, trainable
from flaxvlm.processing import Encoded, Processor
from flaxvlm.sharding import make_mesh, mesh_of, shard_count

USABLE = 0.88  # Of a device's memory. The rest is for the runtime, for fragmentation, and for what estimates miss.
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Setup:
    """`tower` and `policy` are abstract.

    Attributes:
        hosts: Each has an equal run of the mesh's devices.
        memory: The bytes that a device can hold.
        sampler_kernel: What reads the cache while decoding.
    """

    config: ConfigDict
    mesh: Mesh
    hosts: int
    memory: int
    dtype: np.dtype
    tower: Any
    policy: LanguageModel
    sampler_kernel: str
    source: Source

    @classmethod
    def here(cls, config: ConfigDict, workdir: Workdir | None = None) -> "Setup":
        """On the devices of this run, with the kernels that serve them best. All hosts call this together."""
        memory = min(multihost.allgather(_device_memory(), "comparing the devices' memory"))
        source = open_source(config.model.source, workdir)
        model, mesh = abstract_model(source.location), make_mesh(**config.mesh)
        token_ids = lora_tokens.token_ids(config, load_task(config.task), source.location) if config.lora.rank else ()
        setup = cls.of(config, model, token_ids, mesh, jax.devices()[0], multihost.count(), memory, source)
        setup.describe_source()
        return setup if jax.default_backend() == "cpu" else setup.with_checked_kernels()

    @classmethod
    def of(
        cls,
        config: ConfigDict,
        model: Model,
        token_ids: tuple[int, ...],
        mesh: Mesh,
        device: Any,
        host_count: int,
        memory: int,
        source: Source | None = None,
    ) -> "Setup":
        """`model` is abstract, and `token_ids` are those of `lora.tokens`. `device` decides the dtype and kernels."""
        dtype, kernel = compute_dtype(config.model.dtype, device), config.model.attention
        best, *others = usable_kernels(device, dtype)
        if kernel not in ("auto", best, *others):
            raise ConfigError(f"model.attention={kernel} cannot run on {device.device_kind} in {dtype}: use {best}")
        model.use_kernel(best if kernel == "auto" else kernel)
        sampler_kernel = config.sampler.kernel
        if sampler_kernel == "auto":
            sampler_kernel = "pallas" if device.platform == "tpu" else "xla"
        if sampler_kernel == "pallas" and device.platform == "gpu":
            raise ConfigError(f"sampler.kernel=pallas is for TPUs, and cannot run on {device.device_kind}: use xla")
        policy = model.language
        if config.lora.rank:
            policy = lora.adapted(policy, config.lora.rank, config.lora.alpha, token_ids)
        tower, policy = abstract_sharded(model.tower, _tower_mesh(mesh), dtype), abstract_sharded(policy, mesh)
        decoding_mesh(policy, config.sampler.tensor)  # Refuses a replica that the devices cannot form.
        source = source or open_source(config.model.source)
        return cls(config, mesh, host_count, memory, dtype, tower, policy, sampler_kernel, source)

    def describe_source(self) -> None:
        """Says which weights of another run this one starts from."""
        if not self.source.checkpoints:
            return
        last = self.source.checkpoints[-1]
        log.info("model.source is %s at step %d, as kept in %s", last.stage, last.step, last.folder)
        if last.lora and (self.config.lora.rank or self.dtype == jnp.bfloat16):
            log.warning("Its adapters are merged into bfloat16 weights, which loses their smallest changes")

    def with_checked_kernels(self) -> "Setup":
        """Compares each Pallas kernel of ours with plain XLA. Under `auto`, XLA replaces one that fails."""
        config, setup = self.config, self
        if self.policy.kernel == "flash":  # `auto` never chooses it.
            kernel_checks.checked("model.attention", "flash", True, self.sequence_error, self.dtype)
        if self.sampler_kernel == "pallas":
            asked_for = config.sampler.kernel != "auto"
            kernel = kernel_checks.checked("sampler.kernel", "pallas", asked_for, self.paged_error, self.dtype)
            setup = dataclasses.replace(setup, sampler_kernel=kernel)
        return setup

    def sequence_error(self, dtype: DTypeLike | None = None) -> float:
        """Of the kernel for whole sequences, against plain XLA."""
        heads = (self.policy.decoder.config, self.tower.head_shape)
        return kernel_checks.sequence_error(self.policy.kernel, self.tower_mesh, dtype or self.dtype, *heads)

    def paged_error(self, dtype: DTypeLike | None = None) -> float:
        """Of the Pallas kernel that reads the cache, against plain XLA."""
        sizes = (self.policy.decoder.config, self.sampler_config, self.config.rl.group_size)
        return kernel_checks.paged_error(self.decoding_mesh, dtype or self.dtype, *sizes)

    @functools.cached_property
    def processor(self) -> Processor:
        return load_processor(self.source.location, self.config.model.max_image_tokens)

    @functools.cached_property
    def task(self) -> Task:
        return load_task(self.config.task)

    @property
    def tower_mesh(self) -> Mesh:
        return _tower_mesh(self.mesh)

    @property
    def decoding_mesh(self) -> Mesh:
        return decoding_mesh(self.policy, self.config.sampler.tensor)

    @property
    def slots(self) -> int:
        """The branches that all replicas decode at once."""
        return self.sampler_config.slots * len(self.decoding_mesh.devices)

    @functools.cached_property
    def sampler_config(self) -> SamplerConfig:
        """Slots and pages that the config leaves unset follow from an RL step's batch and the devices' memory."""
        config, (replicas, _, tensor) = self.config, self.decoding_mesh.devices.shape
        lengths = (config.prompt.max_tokens, config.response.max_tokens, image_tokens(config))
        given = config.sampler.to_dict() | {"slots": 1, "tensor": tensor, "kernel": self.sampler_kernel}
        sizes = SamplerConfig(*lengths, **given)

        groups = math.ceil(math.ceil(config.rl.batch_size / self.hosts) * self.hosts / replicas)
        branches = groups * config.rl.group_size
        model = (self.policy.decoder.config, self.dtype, int(USABLE * self.memory) - self._held_while_sampling())
        if config.sampler.slots is None:
            sizes = memory.fit_slots(sizes, *model, branches)
        else:
            sizes = dataclasses.replace(sizes, slots=math.ceil(config.sampler.slots * self.hosts / replicas))
        if config.sampler.pages is None:
            kept = branches if settings.method_of(config).forks_its_own else 0
            sizes = memory.fit_pages(sizes, *model, kept)
        return sizes

    def _held_while_sampling(self) -> int:
        """A device's bytes of weights, in training's layout and the sampler's, and of two moments, as Adam has."""
        adam = [trainable(self.policy)] * 2
        reference = trainable(abstract_sharded(self.policy, self.mesh, self.dtype)) if self.config.rl.kl else None
        copy = abstract_sharded(moving(self.policy, self.decoding_mesh, self.dtype), self.decoding_mesh, self.dtype)
        return memory.bytes_per_chip((self.tower, self.policy, adam, reference, copy))

    def trainer(self, allowed: Any) -> Trainer:
        train = self.config.train
        shards = shard_count(self.mesh, "batch") // self.hosts
        shapes = batch_shapes(shards, train.row_lengths, train.tokens_per_device, image_tokens(self.config))
        return Trainer(self.mesh, shapes, allowed, self.dtype, train.remat, settings.optimizer_of(self.config))

    def encoder(self) -> PromptEncoder:
        """Loads the tower."""
        config, tower = self.config, self.load_tower()
        limits = (config.prompt.max_tokens, image_tokens(config))
        return PromptEncoder(self.processor, tower, self.tower_mesh, self.dtype, self.instruction, *limits, self.system)

    @property
    def instruction(self) -> str:
        return self.source.instruction(self.config.prompt.instruction, self.task)

    @property
    def system(self) -> str | None:
        """The system prompt of problems that have none."""
        return self.source.system(self.config.prompt.system, self.instruction)

    def load_tower(self) -> Any:
        return self.source.read_tower(self.tower)

    def load_policy(self, trained: LanguageModel | None = None) -> LanguageModel:
        """The source's policy, or the one whose trained part is given."""
        if not self.config.lora.rank:
            return trained or self.source.read_policy(self.policy)
        base = self.source.read_policy(select(lambda param: param.frozen, self.policy))
        return merge(trained or lora.initial_adapters(self.policy, self.config.seed), base)

    def precision(self) -> Any:
        """A context in which float32 means float32. By default, accelerators round a matmul's inputs."""
        exact = self.dtype == jnp.float32 and self.mesh.devices.flat[0].platform != "cpu"
        return jax.default_matmul_precision("highest") if exact else contextlib.nullcontext()


def image_tokens(config: ConfigDict) -> int:
    """The most that a prompt's images take together."""
    return config.prompt.max_image_tokens or config.model.max_image_tokens


def prompt_maker(config: ConfigDict) -> tuple[Processor, Callable[[Problem], Encoded]]:
    """A run's processor, and `encode_prompt` with its settings. It needs no devices."""
    source = open_source(config.model.source)
    processor = load_processor(source.location, config.model.max_image_tokens)
    instruction = source.instruction(config.prompt.instruction, load_task(config.task))
    return processor, functools.partial(
        encode_prompt,
        processor,
        instruction=instruction,
        max_tokens=config.prompt.max_tokens,
        max_image_tokens=image_tokens(config),
        system=source.system(config.prompt.system, instruction),
    )


def compute_dtype(name: str = "auto", device: jax.Device | None = None) -> np.dtype:
    if name == "auto":
        name = "bfloat16" if has_bfloat16(device or jax.devices()[0]) else "float32"
    return jnp.dtype(name)


def _tower_mesh(mesh: Mesh) -> Mesh:
    """Each device encodes images of its own."""
    return mesh_of(list(mesh.devices.flat), (mesh.shape["data"], -1, 1))


def _device_memory() -> int:
    """CPU devices share half of the host's."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // (2 * jax.local_device_count())
