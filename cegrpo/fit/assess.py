"""Compiles a run's programs, adds up their memory, and says what to change if it is too much."""

import copy
import dataclasses
import logging
import re
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from cegrpo.fit import estimates
from cegrpo.fit.programs import Program, bytes_per_chip, programs
from cegrpo.fit.slices import GIB, Slice
from cegrpo.generation import model_source
from cegrpo.rig import Rig
from flaxvlm.layers import trained
from flaxvlm.pretrained import abstract_model, published_model

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Need:
    """One program's bytes on each chip. Unless it was `compiled`, `bytes` is only a lower bound."""

    name: str
    rows: int
    length: int
    compiled: bool
    bytes: int
    resident_bytes: int
    fits: bool
    estimated_seconds: float


def rig_for(config: ConfigDict, devices: list[Any]) -> Rig:
    source = model_source(config.model.source)
    model = (None if Path(source).exists() else published_model(str(source))) or abstract_model(source)
    return Rig.of(config, model, devices, tuple(range(len(config.lora.tokens))))  # Which ids they are costs nothing.


def assess(rig: Rig, target: Slice, typical: estimates.Typical, every_bucket: bool = False) -> dict[str, Any]:
    """By default it compiles the largest bucket of each program, and nothing if the arguments alone are too large."""
    declared, capacity = programs(rig), target.chip.memory
    chosen = declared if every_bucket else list({program.name: program for program in declared}.values())
    hopeless = any(_held(program) > capacity for program in chosen)
    needs, advice = [], []
    for program in chosen:
        compiled, own = (False, bytes_per_chip(program.arguments)) if hopeless else _compile(program, rig, capacity)
        resident, seconds = (
            bytes_per_chip(program.beside),
            estimates.roofline_seconds(program, rig, target.chip, typical),
        )
        excess = own + resident - capacity
        needs.append(Need(program.name, program.rows, program.length, compiled, own, resident, excess <= 0, seconds))
        advice += [_advice(program, rig, capacity, excess)] if excess > 0 else []
    return {
        "fits": not advice,
        "topology": str(target),
        "chips": rig.mesh.size,
        "hosts": rig.mesh.size // rig.host_mesh.size,
        "capacity_bytes": capacity,
        "programs": [dataclasses.asdict(need) for need in needs],
        "programs_in_all": len(declared),
        "typical": dataclasses.asdict(typical),
        "real_share": estimates.real_shares(rig, typical),
        "advice": list(dict.fromkeys(advice)),
    }


def _compile(program: Program, rig: Rig, capacity: int) -> tuple[bool, int]:
    log.info("Compiling %s%s", program.name, f" for {program.rows} x {program.length}" * bool(program.rows))
    try:
        with rig.precision():
            memory: Any = program.lower().compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error) or "hbm" not in str(error).lower():
            raise
        used = re.search(r"Used ([\d.]+)G of", str(error))
        return False, max(int(float(used[1]) * GIB) if used else 0, capacity + 1)
    arrays = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return True, arrays + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes


def _advice(program: Program, rig: Rig, capacity: int, excess: int) -> str:
    config = rig.config
    state = bytes_per_chip(rig.policy) + 3 * bytes_per_chip(trained(rig.policy))
    if state > 0.7 * capacity or program.kind in ("update", "layout"):
        ways = ["set mesh.data=1"] * (rig.mesh.shape["data"] > 1) + ["set lora.rank=16"] * (not config.lora.rank)
        more = max(1 << (3 * state // capacity).bit_length(), 2) * rig.mesh.size
        return (
            f"The weights, their gradients and Adam's moments take {state / GIB:.1f} GiB on each chip: "
            + ", or ".join([*ways, f"use {more} chips, or chips with more memory"])
        )
    if program.kind == "ViT" and bytes_per_chip(program.beside) < capacity:
        return f"The ViT does not fit: set model.max_image_tokens={config.model.max_image_tokens // 2}"
    if program.kind == "step":
        longest = max(config.train.row_lengths)
        ways = ["set train.remat=True"] * (not config.train.remat)
        ways += [f"set train.tokens_per_device={longest}"] * (config.train.tokens_per_device > longest)
        ways += [f"set mesh.tensor={2 * config.mesh.tensor}"] * (0 < 2 * config.mesh.tensor <= rig.host_mesh.size)
        shorter = "lower the longest of train.row_lengths, and prompt.max_tokens or response.max_tokens with it"
        return "The step does not fit: " + ", or ".join([*ways, shorter])
    if not (slots := _fewer_slots(program, rig, excess)):
        return (
            "Sampling does not fit with even one slot, as each host holds all the weights: use chips with more memory, "
            "or a smaller model.source, or lower prompt.max_tokens and response.max_tokens"
        )
    return f"The cache does not fit: set sampler.slots={slots}, or lower response.max_tokens or prompt.max_tokens"


def _fewer_slots(program: Program, rig: Rig, excess: int) -> int:
    """The largest power of two that frees `excess` bytes, or 0. Half the slots can need as many trunks, for refills."""
    room, config = _held(program) - excess, copy.deepcopy(rig.config)
    for power in reversed(range((config.sampler.slots - 1).bit_length())):
        config.sampler.slots = 1 << power
        smaller = programs(dataclasses.replace(rig, config=config))
        if all(_held(other) <= room for other in smaller if other.kind == program.kind):
            return 1 << power
    return 0


def _held(program: Program) -> int:
    return bytes_per_chip((program.arguments, program.beside))


def describe(result: dict[str, Any]) -> str:
    """The result of `assess`, for people."""
    lines = [
        f"{result['topology']}: {result['chips']} chip(s) on {result['hosts']} host(s), "
        f"{result['capacity_bytes'] / GIB:.2f} GiB usable on each. A run has {result['programs_in_all']} programs.",
        "",
        f"{'program':<22}{'rows x length':>14}{'own GiB':>9}{'beside':>8}{'total':>8}{'estimate':>12}",
    ]
    for need in (Need(**fields) for fields in result["programs"]):
        own, beside, bound = need.bytes / GIB, need.resident_bytes / GIB, "" if need.compiled else ">"
        shape = f"{need.rows} x {need.length}" if need.rows else ""
        sizes = f"{bound + f'{own:.2f}':>9}{beside:>8.2f}{bound + f'{own + beside:.2f}':>8}"
        lines.append(
            f"{need.name:<22}{shape:>14}{sizes}{need.estimated_seconds * 1e3:>9.1f} ms" + "  too much" * (not need.fits)
        )
    typical, share = result["typical"], result["real_share"]
    lines += [
        "",
        "An estimate is a roofline for one call, or one decoded token, without communication. A real chip is slower.",
        f"With prompts of {typical['prompt']} tokens and responses of {typical['response']}, real tokens are "
        f"{share['sft']:.0%} of an SFT step, and {share['rl']:.0%} of an RL step in which no group ties.",
        "",
        "It fits." if result["fits"] else "It does not fit.",
    ]
    return "\n".join([*lines, *(f"- {advice}." for advice in result["advice"])])
