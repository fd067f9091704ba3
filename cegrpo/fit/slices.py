"""TPU slices by name, and devices to compile for in their place."""

import dataclasses
import importlib.util
import os
from typing import Any

GIB = 1 << 30
_FLAT = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_SOLID = {8: "2x2x1", 16: "2x2x2", 32: "2x2x4", 64: "2x4x4", 128: "4x4x4", 256: "4x4x8", 512: "4x8x8", 1024: "8x8x8"}


@dataclasses.dataclass(frozen=True)
class Chip:
    """What one device has. `memory` is what the compiler may use of it, and the rates are the published peaks."""

    memory: int
    flops: float
    bandwidth: float
    shapes: dict[int, str]  # By the number in a slice's name, which for v4 and v5p counts cores, two to a chip.


CHIPS = {
    "v4": Chip(int(30.75 * GIB), 275e12, 1.2e12, _SOLID),
    "v5e": Chip(int(15.75 * GIB), 197e12, 0.82e12, _FLAT),
    "v5p": Chip(int(95.74 * GIB), 459e12, 2.76e12, _SOLID),
    "v6e": Chip(int(31.25 * GIB), 918e12, 1.64e12, _FLAT),
}


@dataclasses.dataclass(frozen=True)
class Slice:
    generation: str
    size: int

    @classmethod
    def named(cls, name: str) -> "Slice":
        generation, _, size = name.lower().replace("v5litepod", "v5e").partition("-")
        if generation not in CHIPS:
            raise ValueError(f"{name!r} is no topology: write one such as v6e-64, with any of {', '.join(CHIPS)}")
        if size not in map(str, CHIPS[generation].shapes):
            sizes = ", ".join(f"{generation}-{size}" for size in CHIPS[generation].shapes)
            raise ValueError(f"{name!r} is not one of {sizes}")
        return cls(generation, int(size))

    def __str__(self) -> str:
        return f"{self.generation}-{self.size}"

    @property
    def chip(self) -> Chip:
        return CHIPS[self.generation]

    def devices(self) -> list[Any]:
        """Devices that can be compiled for and not run on. Call this before anything else imports JAX."""
        if not importlib.util.find_spec("libtpu"):
            raise OSError('The TPU compiler is not installed: run `pip install ".[tpu]"` in the checkout, on Linux')
        os.environ.update(self.environment())
        from jax.experimental import topologies

        shape = self.chip.shapes[self.size]
        options: dict[str, Any] = {"chip_config_name": "megacore"} if self.generation == "v4" else {}
        if shape in ("1x1", "2x4"):  # These are one host. All others have 2x2 chips on each.
            options["chips_per_host_bounds"] = (*map(int, shape.split("x")), 1)
        return list(topologies.get_topology_desc(f"{self.generation}:{shape}", "tpu", **options).devices)

    def environment(self) -> dict[str, str]:
        """Tells libtpu all that it would otherwise ask the cloud's metadata server, and leaves any real chip alone."""
        return {
            "JAX_PLATFORMS": "cpu",
            "JAX_ENABLE_COMPILATION_CACHE": "false",  # A program cannot be loaded back without its devices.
            "TPU_SKIP_MDS_QUERY": "1",
            "TPU_WORKER_HOSTNAMES": "localhost",
            "TPU_WORKER_ID": "0",
            "TPU_ACCELERATOR_TYPE": str(self).replace("v5e", "v5litepod"),
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        }
