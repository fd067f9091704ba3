"""Lowers or compiles a run's programs, adds up their memory, and models the time of those that fit."""

import dataclasses
import logging
import re
from collections.abc import Sequence
from typing import Any

import jax
from ml_collections import ConfigDict

from cegrpo.sampling.memory import bytes_per_chip
from cegrpo.stages.setup import Setup
from cegrpo.tools.fit import timing
from cegrpo.tools.fit.advice import advice
from cegrpo.tools.fit.prices import Prices
from cegrpo.tools.fit.programs import Program, largest, programs
from cegrpo.tools.fit.target import Target
from cegrpo.tools.fit.workload import Step, Typical, typical_steps
from cegrpo.training.chips import GIB

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Need:
    """One program's bytes on each chip. Unless it was `compiled`, `bytes` is an estimate."""

    name: str
    rows: int
    length: int
    lowered: bool
    compiled: bool
    bytes: int
    resident_bytes: int
    fits: bool
    estimated_seconds: float


def assess(
    config: ConfigDict,
    target: Target,
    typical: Typical,
    tokens_per_pass: float,
    steps: Sequence[Step] | None = None,
    every_bucket: bool = False,
) -> dict[str, Any]:
    """By default it takes the largest bucket of each program. It lowers nothing if arguments alone are too large."""
    setup = target.setup(config)
    declared, price = programs(setup), Prices(setup, target.slice.chip)
    chosen = declared if every_bucket else largest(declared)
    lowers = all(program.held_bytes <= setup.memory for program in chosen)
    needs = []
    for program in chosen:
        resident, seconds = bytes_per_chip(program.beside), timing.call_seconds(program, setup, price, typical)
        compiled, own = False, program.estimated_bytes - resident
        if lowers:
            bucket = f" for {program.rows} x {program.length}" if program.rows else ""
            log.info("%s %s%s", "Compiling" if target.compiles else "Lowering", program.name, bucket)
            if target.compiles:
                compiled, own = _compile(program, setup)
            else:
                program.lower_for(target.device)
        fits = own + resident <= setup.memory
        needs.append(Need(program.name, program.rows, program.length, lowers, compiled, own, resident, fits, seconds))

    totals, fits = [need.bytes + need.resident_bytes for need in needs], all(need.fits for need in needs)
    steps = steps or typical_steps(config, typical)
    step = timing.rl_step(setup, price, steps, tokens_per_pass) if fits else None
    sft_share = timing.real_share(setup, typical_steps(config, typical, "sft"))
    return {
        "fits": fits,
        "compiled": any(need.compiled for need in needs),
        "has_compiler": target.compiles,
        "topology": str(target.slice),
        "chips": setup.mesh.size,
        "hosts": setup.hosts,
        "capacity_bytes": setup.memory,
        "spare_share": 1 - max(totals) / setup.memory,
        "sampler": _sampler(setup),
        "programs": [dataclasses.asdict(need) for need in needs],
        "programs_in_all": len(declared),
        "typical": dataclasses.asdict(typical),
        "real_share": {"sft": sft_share, "rl": step["real_share"] if step else timing.real_share(setup, steps)},
        "step": step,
        "rl": step and timing.rl_stage(setup, step["seconds"]),
        "advice": advice(setup, target, list(zip(chosen, totals, strict=True))),
    }


def _sampler(setup: Setup) -> dict[str, int]:
    """Slots and pages are a replica's."""
    capacity, (replicas, _, tensor) = setup.sampler_config, setup.decoding_mesh.devices.shape
    sizes = {"slots": capacity.slots, "pages": capacity.pool_pages, "page_tokens": capacity.page_tokens}
    return {"replicas": replicas, "tensor": tensor, **sizes}


def _compile(program: Program, setup: Setup) -> tuple[bool, int]:
    """Whether the compiler took it, and its own bytes. One that is refused for its size needs more than there is."""
    try:
        with setup.precision():
            memory: Any = program.lower().compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error) or "hbm" not in str(error).lower():
            raise
        used = re.search(r"Used ([\d.]+)G of", str(error))
        return False, max(int(float(used[1]) * GIB) if used else 0, setup.memory + 1)
    arrays = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return True, arrays + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes
