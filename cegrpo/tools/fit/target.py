"""A slice together with the devices that stand in for it, and a config laid out on them."""

import dataclasses
from pathlib import Path
from typing import Any

from jax.sharding import AbstractDevice
from ml_collections import ConfigDict

from cegrpo.runtime.errors import UserError
from cegrpo.stages.setup import Setup, model_source
from cegrpo.tools.fit.slices import Slice
from flaxvlm.hf import abstract_model, published_model
from flaxvlm.sharding import make_mesh


@dataclasses.dataclass(frozen=True)
class Target:
    """With `compiles`, programs are compiled for `devices`. Without, those only pose as the slice's chips."""

    slice: Slice
    devices: list[Any]
    compiles: bool

    @property
    def device(self) -> Any:
        """What the dtype and the kernels are chosen for."""
        chip = self.slice.chip
        return self.devices[0] if self.compiles else AbstractDevice(chip.kinds[0], chip.cores, "tpu")

    def setup(self, config: ConfigDict) -> Setup:
        source, hosts = model_source(config.model.source), self.slice.hosts
        model = (None if Path(source).exists() else published_model(str(source))) or abstract_model(source)
        mesh = make_mesh(**config.mesh, devices=self.devices)
        if (on_host := mesh.size // hosts) % mesh.shape["tensor"]:  # CPU devices do not know their hosts.
            raise UserError(f"A mesh's tensor={mesh.shape['tensor']} must divide the {on_host} device(s) of a host")
        token_ids = tuple(range(len(config.lora.tokens)))  # Which ids they are costs nothing.
        return Setup.of(config, model, token_ids, mesh, self.device, hosts, self.slice.chip.memory)
