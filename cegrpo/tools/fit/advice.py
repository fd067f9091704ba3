"""What to change when a run does not fit. Each change that is offered has been tried on the estimate."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cegrpo.sampling.memory import bytes_per_chip, token_bytes
from cegrpo.stages.setup import Setup
from cegrpo.tools.fit.programs import SAMPLING, TRAINING, Program, largest, programs
from cegrpo.tools.fit.target import Target
from cegrpo.training.chips import GIB
from flaxvlm.params import trainable

Changes = dict[str, Any]


def advice(setup: Setup, target: Target, needs: Sequence[tuple[Program, int]]) -> list[str]:
    """A line for training and one for sampling, if they do not fit. `needs` has each program's bytes on a chip."""
    lines, weights = [], bytes_per_chip(trainable(setup.policy))
    for kinds in (TRAINING, SAMPLING):
        own = [(program, need) for program, need in needs if program.kind in kinds]
        excess = max(need for _, need in own) - setup.memory
        if excess <= 0:
            continue
        # What the compiler found beyond the estimate is taken to stay.
        missed = dict.fromkeys(kinds, 0)
        for program, need in own:
            missed[program.kind] = max(missed[program.kind], need - program.estimated_bytes)
        if kinds is TRAINING:
            what, state, options = "Training", 4 * weights, _for_training(setup)
            shorter = "lower the longest of train.row_lengths, and prompt.max_tokens or response.max_tokens with it"
        else:
            what, state, options = "Sampling", 3 * weights, _for_sampling(setup, excess)
            shorter = "lower prompt.max_tokens and response.max_tokens"
        tried = (next((c for c in option if _fits(setup, target, c, missed)), None) for option in options)
        ways = ["set " + " and ".join(f"{key}={value}" for key, value in c.items()) for c in tried if c]
        # More chips split the state further. Nothing else is counted on to shrink.
        enough = [s for s in target.slice.larger() if state * (1 - target.slice.chips / s.chips) >= excess]
        ways += [f"use {larger}" for larger in enough[:1]]
        ways = ways or ["use chips with more memory", "a smaller model.source", shorter]
        lines.append(f"{what} needs {excess / GIB:.1f} GiB too much on each chip: {', or '.join(ways)}")
    return lines


def _for_training(setup: Setup) -> Iterator[list[Changes]]:
    """Lists of changes, each with its mildest first."""
    config, longest = setup.config, max(setup.config.train.row_lengths)
    if not config.train.remat:
        yield [{"train.remat": True}]
    if config.train.tokens_per_device > longest:
        yield [{"train.tokens_per_device": longest}]
    if setup.mesh.shape["data"] > 1:
        yield [{"mesh.data": 1}]
    sizes = [size for size in (2, 4, 8) if setup.mesh.shape["tensor"] < size <= setup.mesh.size // setup.hosts]
    yield [{"mesh.tensor": size} for size in sizes]
    if not config.lora.rank:
        yield [{"lora.rank": 16}, *({"lora.rank": 16, "mesh.tensor": size} for size in sizes)]


def _for_sampling(setup: Setup, excess: int) -> Iterator[list[Changes]]:
    config, capacity, tensor = setup.config, setup.sampler_config, setup.decoding_mesh.shape["tensor"]
    page_bytes = capacity.page_tokens * token_bytes(setup.policy.decoder.config, setup.dtype, tensor)
    if (pages := capacity.pool_pages - math.ceil(excess / page_bytes)) >= capacity.sequence_pages:
        yield [{"sampler.pages": pages}]
    if slots := config.sampler.slots:
        yield [{"sampler.slots": 1 << power} for power in reversed(range((slots - 1).bit_length()))]
    if config.sampler.tensor:
        yield [{"sampler.tensor": size} for size in (2, 4, 8) if size > tensor]
    if config.sampler.prefill_tokens > capacity.longest:
        yield [{"sampler.prefill_tokens": capacity.longest}]
    if not config.lora.rank:
        yield [{"lora.rank": 16}]


def _fits(setup: Setup, target: Target, changes: Changes, missed: Mapping[str, int]) -> bool:
    """Whether the programs of the kinds in `missed` would."""
    config = copy.deepcopy(setup.config)
    config.update_from_flattened_dict(changes)
    try:
        changed = target.setup(config)
    except ValueError:  # The devices or the model's heads cannot be split so.
        return False
    found = [program for program in largest(programs(changed)) if program.kind in missed]
    return all(program.estimated_bytes + missed[program.kind] <= setup.memory for program in found)
