"""A config laid out on devices. A run fills it with weights, and `cegrpo fit` compiles for it without any."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from cegrpo.config.loading import ConfigError
from cegrpo.credit.methods import METHODS
from cegrpo.generation import compute_dtype, model_source
from cegrpo.prompter import Prompter, instruction_of
from cegrpo.sampling.sampler import Capacity
from cegrpo.training.step import AdamW, Trainer, batch_shapes
from flaxvlm import lora
from flaxvlm.attention import usable_kernels
from flaxvlm.layers import fill, placed, select
from flaxvlm.model import LanguageModel, Model
from flaxvlm.pretrained import abstract_model, read_weights
from flaxvlm.prompt import Processor
from flaxvlm.sharding import host_devices, make_mesh, mesh_of


@dataclasses.dataclass(frozen=True)
class Rig:
    """`tower` and `policy` are abstract. The policy spans the mesh, and each host has a tower for its own images."""

    config: ConfigDict
    mesh: Mesh
    host_mesh: Mesh
    dtype: np.dtype
    tower: Any
    policy: LanguageModel

    @classmethod
    def of(cls, config: ConfigDict, model: Model, devices: Sequence[jax.Device], token_ids: tuple[int, ...]) -> "Rig":
        """`model` is abstract, and `token_ids` are those of `lora.tokens`."""
        mesh = make_mesh(**config.mesh, devices=devices)
        host_mesh = mesh_of(host_devices(mesh), (1, -1, 1))
        dtype, kernel = compute_dtype(config.model.dtype, devices[0]), config.model.attention
        best, *others = usable_kernels(devices[0], dtype)
        if kernel not in ("auto", best, *others):
            raise ConfigError(f"model.attention={kernel} cannot run on {devices[0].device_kind} in {dtype}: use {best}")
        model.use_kernel(best if kernel == "auto" else kernel)
        policy = model.language
        if config.lora.rank:
            policy = lora.adapted(policy, config.lora.rank, config.lora.alpha, token_ids)
        return cls(config, mesh, host_mesh, dtype, placed(model.tower, host_mesh, dtype), placed(policy, mesh))

    @classmethod
    def here(cls, config: ConfigDict, processor: Processor) -> "Rig":
        """On the devices of this run."""
        ids = {token: processor.tokenizer.encode(token).tolist() for token in config.lora.tokens if config.lora.rank}
        if split := next((token for token in ids if len(ids[token]) != 1), None):
            raise ConfigError(f"lora.tokens has {split!r}, which is not one token of {config.model.source}")
        return cls.of(config, abstract_model(processor.folder), jax.devices(), tuple(id for (id,) in ids.values()))

    @property
    def capacity(self) -> Capacity:
        config = self.config
        return Capacity(
            **config.sampler, prompt_tokens=config.prompt.max_tokens, image_tokens=config.model.max_image_tokens
        )

    @property
    def rl_capacity(self) -> Capacity:
        """On a pod, a host's share of a step often fits its slots at once."""
        rl, hosts = self.config.rl, self.mesh.size // self.host_mesh.size
        waits = math.ceil(rl.batch_size / hosts) * rl.group_size > self.config.sampler.slots
        return dataclasses.replace(self.capacity, refills=waits or METHODS[rl.method].fork_samples > 0)

    def trainer(self, allowed: Any) -> Trainer:
        train = self.config.train
        shapes = batch_shapes(self.mesh, train.row_lengths, train.tokens_per_device, self.config.model.max_image_tokens)
        return Trainer(self.mesh, shapes, allowed, self.dtype, train.remat, AdamW(**self.config.optimizer))

    def prompter(self, processor: Processor, of_task: str | None = None) -> Prompter:
        """Loads the tower. `of_task` is the task's instruction, if it has one."""
        prompt = self.config.prompt
        instruction = instruction_of(processor.folder, prompt.instruction, of_task)
        limits = (prompt.max_tokens, self.config.model.max_image_tokens)
        return Prompter(processor, self._read(self.tower, "tower."), self.host_mesh, self.dtype, instruction, *limits)

    def load_policy(self, trained: LanguageModel | None = None) -> LanguageModel:
        """The source's policy, or the one whose trained part is given."""
        if not self.config.lora.rank:
            return trained or self._read(self.policy, "language.")
        base = self._read(select(lambda param: param.frozen, self.policy), "language.")
        return fill(trained or lora.initial_adapters(self.policy, self.config.seed), base)

    def precision(self) -> Any:
        """A context in which float32 means float32. By default, accelerators round a matmul's inputs."""
        exact = self.dtype == jnp.float32 and self.mesh.devices.flat[0].platform != "cpu"
        return jax.default_matmul_precision("highest") if exact else contextlib.nullcontext()

    def _read(self, like: Any, prefix: str) -> Any:
        return read_weights(model_source(self.config.model.source), like, prefix)
