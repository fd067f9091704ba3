"""What each accelerator can do, by its maker's figures. It imports no JAX."""

import dataclasses

GIB = 1 << 30


@dataclasses.dataclass(frozen=True)
class Chip:
    """One JAX device. Only the TPUs that `cegrpo fit` plans for need more than the first two fields.

    Attributes:
        kinds: What its `device_kind` can start with.
        flops: The dense bfloat16 peak, a second.
        memory: The bytes that the compiler may use.
        bandwidth: Of that memory, in bytes a second.
        link: To a neighbour, in bytes a second.
        cores: Those that work as the one device.
    """

    kinds: tuple[str, ...]
    flops: float
    memory: int = 0
    bandwidth: float = 0.0
    link: float = 0.0
    cores: int = 1


CHIPS = {
    "v4": Chip(("TPU v4",), 275e12, int(30.75 * GIB), 1.2e12, 45e9, cores=2),
    "v5e": Chip(("TPU v5 lite", "TPU v5e"), 197e12, int(15.75 * GIB), 0.82e12, 45e9),
    "v5p": Chip(("TPU v5",), 459e12, int(95.74 * GIB), 2.76e12, 90e9, cores=2),
    "v6e": Chip(("TPU v6 lite", "TPU v6"), 918e12, int(31.25 * GIB), 1.64e12, 90e9),
    "7x": Chip(("TPU7x",), 2307e12 / 2),  # A chip is two devices.
    "A100": Chip(("NVIDIA A100",), 312e12),
    "H100 PCIe": Chip(("NVIDIA H100 PCIe",), 756e12),
    "Hopper NVL": Chip(("NVIDIA H100 NVL", "NVIDIA H200 NVL"), 835e12),
    "Hopper": Chip(("NVIDIA H100", "NVIDIA H200"), 989e12),
    "B200": Chip(("NVIDIA B200",), 2250e12),
}


def chip_of(device_kind: str) -> Chip | None:
    """The first in `CHIPS` that matches."""
    return next((chip for chip in CHIPS.values() if device_kind.startswith(chip.kinds)), None)
