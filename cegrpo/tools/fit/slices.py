"""TPU slices by name, and devices to plan for in their place."""

import dataclasses
import importlib.util
import os
from typing import Any

from cegrpo.runtime.errors import UserError
from cegrpo.training.chips import CHIPS, Chip

# By the number in a slice's name, which counts cores.
_FLAT = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_SOLID = {8: "2x2x1", 16: "2x2x2", 32: "2x2x4", 64: "2x4x4", 128: "4x4x4", 256: "4x4x8", 512: "4x8x8", 1024: "8x8x8"}
SHAPES = {"v4": _SOLID, "v5e": _FLAT, "v5p": _SOLID, "v6e": _FLAT}
_ONE_HOST = ("1x1", "2x4")  # All others have 2x2 chips on each host.


def has_compiler() -> bool:
    return importlib.util.find_spec("libtpu") is not None


@dataclasses.dataclass(frozen=True)
class Slice:
    generation: str
    size: int

    @classmethod
    def named(cls, name: str) -> "Slice":
        generation, _, size = name.lower().replace("v5litepod", "v5e").partition("-")
        if generation not in SHAPES:
            raise UserError(f"{name!r} is no topology: write one such as v6e-64, with any of {', '.join(SHAPES)}")
        if size not in map(str, SHAPES[generation]):
            sizes = ", ".join(f"{generation}-{size}" for size in SHAPES[generation])
            raise UserError(f"{name!r} is not one of {sizes}")
        return cls(generation, int(size))

    def __str__(self) -> str:
        return f"{self.generation}-{self.size}"

    @property
    def chip(self) -> Chip:
        return CHIPS[self.generation]

    @property
    def chips(self) -> int:
        return self.size // self.chip.cores

    @property
    def shape(self) -> str:
        return SHAPES[self.generation][self.size]

    @property
    def hosts(self) -> int:
        return 1 if self.shape in _ONE_HOST else self.chips // 4

    def larger(self) -> list["Slice"]:
        """Of the same generation, smallest first."""
        return [Slice(self.generation, size) for size in SHAPES[self.generation] if size > self.size]

    def devices(self) -> list[Any]:
        """libtpu's, which can be compiled for and not run on, or else as many CPU devices.

        Call this before anything else imports JAX.
        """
        os.environ.update(self.environment())
        import jax
        from jax.experimental import topologies

        if not has_compiler():
            if jax.device_count() < self.chips:
                raise UserError(f"JAX has already started, with too few devices to stand in for {self}")
            return jax.devices()[: self.chips]
        options: dict[str, Any] = {"chip_config_name": "megacore"} if self.generation == "v4" else {}
        if self.shape in _ONE_HOST:
            options["chips_per_host_bounds"] = (*map(int, self.shape.split("x")), 1)
        return list(topologies.get_topology_desc(f"{self.generation}:{self.shape}", "tpu", **options).devices)

    def environment(self) -> dict[str, str]:
        """Tells libtpu all that it would otherwise ask the cloud's metadata server, and leaves any real chip alone."""
        return {
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": str(self.chips),
            "JAX_ENABLE_COMPILATION_CACHE": "false",  # A program cannot be loaded back without its devices.
            "TPU_SKIP_MDS_QUERY": "1",
            "TPU_WORKER_HOSTNAMES": "localhost",
            "TPU_WORKER_ID": "0",
            "TPU_ACCELERATOR_TYPE": str(self).replace("v5e", "v5litepod"),
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        }
