"""How fast a step was, and a profile of it."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax

from cegrpo.runtime.workdir import Workdir
from cegrpo.training import flops


def rates(metrics: Mapping[str, float]) -> dict[str, float]:
    """The update's real tokens a second, and its model FLOPs as a share of all devices' peak."""
    if not metrics.get("flops"):
        return {}
    seconds, peak = metrics["seconds/update"], jax.device_count() * flops.peak(jax.local_devices()[0])
    return {
        "speed/update_tokens_per_second": metrics["tokens/real"] / seconds,
        "speed/update_utilization": metrics["flops"] / seconds / peak,
    }


@contextlib.contextmanager
def profiled(folder: Workdir, stage: str, step: int) -> Iterator[None]:
    """Traces this host and its devices, and stores that where TensorBoard and XProf look for it."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # Tracing each Python call would slow the host, and so distort the picture.
    with tempfile.TemporaryDirectory() as scratch:
        with jax.profiler.trace(scratch, profiler_options=options):
            yield
        for file in Path(scratch).glob("plugins/profile/*/*"):
            folder.write_bytes(f"tensorboard/{stage}/plugins/profile/step_{step:06}/{file.name}", file.read_bytes())
