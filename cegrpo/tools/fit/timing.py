"""Modelled times: of an RL step, of the RL stage, and of one call of each program."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from cegrpo.runtime.errors import UserError
from cegrpo.stages.settings import method_of
from cegrpo.stages.setup import Setup
from cegrpo.tools.fit import counts, prices
from cegrpo.tools.fit.programs import Program
from cegrpo.tools.fit.workload import Step, Typical
from cegrpo.training.flops import visible_pairs
from flaxvlm.sharding import shard_count

HIT_RATE = 0.431  # The chance that a guess holds if those before it did. Three guesses then give 1.7 tokens a pass.
STEPS_IF_UNKNOWN = 100


def draft_rate(draft_tokens: int, given: float | None = None) -> float:
    """The tokens that a live branch is assumed to draw in a pass."""
    if given is None:
        return round(sum(HIT_RATE**count for count in range(draft_tokens + 1)), 2)
    if not 1 <= given <= draft_tokens + 1:
        raise UserError(
            f"--tokens_per_pass must be from 1 to {draft_tokens + 1} with sampler.draft_tokens={draft_tokens}, "
            f"not {given:g}"
        )
    return given


def rl_step(setup: Setup, price: prices.Prices, steps: Sequence[Step], tokens_per_pass: float) -> dict[str, Any]:
    """The mean over `steps`."""
    seconds: dict[str, float] = collections.defaultdict(float)
    passes = read = needed = 0
    for step in steps:
        shares = counts.dealt(setup, step)
        sampled = counts.sampling(setup, shares, tokens_per_pass)
        seconds["layout"] += prices.LAYOUT
        seconds["ViT"] += sum(calls * price.tower(size) for size, calls in counts.tower_calls(setup, shares).items())
        seconds["prefill"] += sum(map(price.prefill, sampled.prefills))
        seconds["decode"] += sum(float(price.passes(chunk).sum()) for chunk in sampled.chunks)
        seconds["rewards"] += prices.REWARDS
        seconds["update"] += _update(setup.config.rl, price, counts.training(setup, shares).micro_batches)
        passes += sum(len(chunk.read) for chunk in sampled.chunks)
        read += sum(int(chunk.read.sum()) for chunk in sampled.chunks)
        needed += sum(int(chunk.needed.sum()) for chunk in sampled.chunks)
    mean = sum(seconds.values()) / len(steps)
    return {
        "modelled": True,
        "seconds": mean,
        "chip_seconds": mean * setup.mesh.size,
        "phase_seconds": {phase: total / len(steps) for phase, total in seconds.items()},
        "passes": passes / len(steps),
        "tokens_per_pass": tokens_per_pass,
        "cache_read_ratio": read / needed,
        "real_share": real_share(setup, steps),
        "left_out": _left_out(setup),
    }


def rl_stage(setup: Setup, step_seconds: float) -> dict[str, Any]:
    """Unless `rl.steps` is set, the stage's length depends on the data."""
    known = setup.config.rl.steps is not None
    steps = setup.config.rl.steps if known else STEPS_IF_UNKNOWN
    hours = steps * step_seconds / 3600
    return {"modelled": True, "whole": known, "steps": steps, "hours": hours, "chip_hours": hours * setup.mesh.size}


def real_share(setup: Setup, steps: Sequence[Step]) -> float:
    """Of the places in the update's rows, those that are not padding."""
    packed = [counts.training(setup, counts.dealt(setup, step)) for step in steps]
    return sum(each.real_tokens for each in packed) / max(sum(each.places for each in packed), 1)


def call_seconds(program: Program, setup: Setup, price: prices.Prices, typical: Typical) -> float:
    """One call with full rows, or for decoding one pass with every slot halfway through a typical response."""
    sizes, length = setup.sampler_config, program.length
    if program.kind == "ViT":
        return price.tower(length)
    if program.kind == "layout":
        return prices.LAYOUT
    if program.kind == "prefill":
        return price.prefill(counts.Rows(length, sizes.prefill_image_tokens(length), 0, visible_pairs(0, length)))
    if program.kind == "decode":
        slots, members = program.rows // len(setup.decoding_mesh.devices), program.arguments[2].members.shape[1]
        trunk, own = (sizes.pages_for(n) * sizes.page_tokens for n in (typical.prompt, typical.response // 2))
        read, keys = np.array([[slots * own + slots // members * trunk]]), np.array([[slots * (own + trunk)]])
        return float(price.passes(counts.Passes(slots, read, read, keys))[0])
    if program.kind == "update":
        return price.optimizer()
    tokens = program.rows * length // shard_count(setup.mesh, "batch")
    rows = counts.Rows(tokens, tokens // 4, tokens, tokens * min(typical.prompt + typical.response, length) // 2)
    return price.reference(rows) if program.name == "reference" else price.micro_batch(rows)


def _update(rl: ConfigDict, price: prices.Prices, micro_batches: Sequence[counts.Rows]) -> float:
    if not micro_batches:
        return 0.0
    reference = sum(map(price.reference, micro_batches)) if rl.kl else 0.0
    return reference + rl.updates_per_batch * (sum(map(price.micro_batch, micro_batches)) + price.optimizer())


def _left_out(setup: Setup) -> list[str]:
    """What a run spends time on, and the model does not count."""
    rl = setup.config.rl
    left_out = ["compilation", "validation", "checkpoints", "writing the cache", "the hosts' own work"]
    if rl.prefixes == "refresh":
        left_out.append("the harvests that refresh the prefixes")
    if method_of(setup.config).forks_its_own:
        left_out.append("this method's further rounds of sampling for its forks")
    if rl.resample_rounds:
        left_out.append("the groups that replace tied ones")
    if setup.sampler_kernel == "xla":
        left_out.append("what sampler.kernel=xla reads beyond the Pallas kernel")
    return left_out
