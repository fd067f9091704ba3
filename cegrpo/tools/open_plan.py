"""What `cegrpo open` will download, and what `fit`'s cost model expects of each part."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import huggingface_hub
from ml_collections import ConfigDict

from cegrpo.data import naming
from cegrpo.data.benchmarks import BENCHMARKS, name_of
from cegrpo.data.datasets import DATASETS
from cegrpo.stages.settings import method_of
from cegrpo.stages.setup import Setup
from cegrpo.tools.fit import timing
from cegrpo.tools.fit.prices import Prices
from cegrpo.tools.fit.programs import largest, programs
from cegrpo.tools.fit.workload import Typical, typical_steps
from cegrpo.training.chips import GIB, Chip, chip_of

TYPICAL = Typical(prompt=1000, response=2000)  # As `cegrpo fit` has them.


def for_these_devices(setup: Setup) -> str:
    """The plan that a run prints before it starts."""
    lines = list(describe_downloads(downloads(setup.config)))
    kind = setup.mesh.devices.flat[0].device_kind
    if (chip := chip_of(kind)) and chip.bandwidth:
        lines += describe_cost(cost(setup, chip), f"{setup.mesh.size} x {kind}")
    else:
        lines.append(f"`cegrpo fit` has no prices for {kind}; `--plan=TOPOLOGY` gives a TPU's. The work is at most:")
        lines += [f"  {name}: {count:,} {unit}" for name, (count, unit) in _work(setup.config).items()]
    return "\n".join(lines)


def downloads(config: ConfigDict) -> list[dict[str, Any]]:
    """Each repository of the Hub that the run reads, with the `bytes` of all its files, or None if unknown."""
    repositories: dict[tuple[str, str], None] = {}
    if re.fullmatch(r"[\w.-]+/[\w.-]+", config.model.source) and not naming.exists(config.model.source):
        repositories["model", config.model.source] = None
    for source in (*config.open.train, config.open.validation, config.data.test, *config.open.benchmarks):
        place = naming.parse(source, DATASETS).place
        if place.startswith(naming.HUB):
            owner, _, rest = place.removeprefix(naming.HUB).removeprefix("datasets/").partition("/")
            repositories["dataset", f"{owner}/{rest.partition('/')[0]}"] = None
    return [{"kind": kind, "name": name, "bytes": _size(kind, name)} for kind, name in repositories]


def cost(setup: Setup, chip: Chip) -> dict[str, Any]:
    """Modelled, for as many problems as `open.problems` allows, and with every attempt at a trace used."""
    config = setup.config
    typical = Typical(min(TYPICAL.prompt, config.prompt.max_tokens), min(TYPICAL.response, config.response.max_tokens))
    price, rate = Prices(setup, chip), timing.draft_rate(config.sampler.draft_tokens)
    rl_step = timing.rl_step(setup, price, typical_steps(config, typical), rate)
    rl = rl_step["phase_seconds"]
    sft = timing.rl_step(setup, price, typical_steps(config, typical, "sft"), rate)["phase_seconds"]
    response = (rl["ViT"] + rl["prefill"] + rl["decode"]) / (config.rl.batch_size * config.rl.group_size)

    work = _work(config)
    seconds = {
        "traces": response,
        "SFT": sft["ViT"] + sft["update"],
        "harvest": response,
        "RL": sum(rl.values()),
        "benchmarks": response,
    }
    parts = [
        {"name": name, "count": count, "unit": unit, "hours": count * seconds[name] / 3600}
        for name, (count, unit) in work.items()
    ]
    hours = sum(part["hours"] for part in parts)
    return {
        "chips": setup.mesh.size,
        "typical": {"prompt": typical.prompt, "response": typical.response},
        "parts": parts,
        "left_out": ["preparing the data", "data.test", "your own benchmarks", *rl_step["left_out"]],
        "hours": hours,
        "chip_hours": hours * setup.mesh.size,
        "bytes": max(program.estimated_bytes for program in largest(programs(setup))),
        "capacity_bytes": setup.memory,
    }


def describe_downloads(found: list[dict[str, Any]]) -> Iterator[str]:
    if not found:
        yield "It downloads nothing."
        return
    yield "It downloads the files that it needs of these, so at most:"
    for each in found:
        size = "unknown" if each["bytes"] is None else f"{each['bytes'] / 1e6:,.0f} MB"
        yield f"{size:>12}  {each['kind']} {each['name']}"


def describe_cost(result: Mapping[str, Any], devices: str) -> Iterator[str]:
    lengths = "prompts of {prompt} tokens and responses of about {response}".format(**result["typical"])
    yield f"Modelled by `cegrpo fit`, not measured, on {devices}, with {lengths}, at most:"
    for part in result["parts"]:
        yield f"{part['hours']:>9.2f} h  {part['name']}: {part['count']:,} {part['unit']}"
    yield f"{result['hours']:>9.2f} h  in all, or {result['chip_hours']:,.0f} chip-hours"
    yield f"That leaves out: {', '.join(result['left_out'])}."
    verdict = "fits" if result["bytes"] <= result["capacity_bytes"] else "DOES NOT FIT"
    memory = f"{result['bytes'] / GIB:.1f} of {result['capacity_bytes'] / GIB:.1f} GiB a chip"
    yield f"By the estimate it {verdict}, with {memory}. `cegrpo fit` checks that, and says what to change."


def _work(config: ConfigDict) -> dict[str, tuple[int, str]]:
    """The most that each part does."""
    limit, method, rl = config.data.limit, method_of(config), config.rl
    for_rl = round(config.open.problems * config.data.rl_share)
    untraced = config.open.problems - for_rl
    for_rl, traced = min(for_rl, limit.rl or for_rl), min(untraced, limit.sft or untraced)
    harvested = min(config.harvest.problems, for_rl) * config.harvest.responses if method.uses_pool else 0

    rl_steps = rl.steps
    if rl_steps is None:  # A pass over the problems also has their share of prefixes.
        share = rl.prefix_share if method.selects_events else 0
        rl_steps = math.ceil(rl.epochs * (for_rl / (1 - share) if share < 1 else harvested) / rl.batch_size)
    sft_steps = config.sft.steps
    if sft_steps is None:
        sft_steps = math.ceil(config.sft.epochs * traced / config.sft.batch_size)
    rows = sum(BENCHMARKS[name].paper_rows for source in config.open.benchmarks if (name := name_of(source)))
    return {
        "traces": (untraced * config.open.attempts, "responses"),
        "SFT": (sft_steps, "steps"),
        "harvest": (harvested if rl_steps else 0, "responses"),
        "RL": (rl_steps, "steps"),
        "benchmarks": (rows * (3 if rl_steps else 2), "responses"),
    }


def _size(kind: str, name: str) -> int | None:
    repository, _, revision = name.partition("@")
    describe = huggingface_hub.dataset_info if kind == "dataset" else huggingface_hub.model_info
    try:
        info = describe(repository, revision=revision or None, files_metadata=True, timeout=30)
    except Exception:  # The client's errors share no base. Fetching the files will say what is wrong.
        return None
    return sum(file.size or 0 for file in info.siblings or ())
