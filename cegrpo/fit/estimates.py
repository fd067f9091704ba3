"""Arithmetic on a run's shapes: the least time that each program could take, and how much of a step is padding."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from cegrpo.fit.programs import Program, blank_trunk, bytes_per_chip
from cegrpo.fit.slices import Chip
from cegrpo.rig import Rig
from cegrpo.training.packing import fewest_places, places, plans
from cegrpo.trees import Branch, Tree


@dataclasses.dataclass(frozen=True)
class Typical:
    """Lengths in tokens."""

    prompt: int
    response: int


def roofline_seconds(program: Program, rig: Rig, chip: Chip, typical: Typical) -> float:
    """One call, or for decoding one token, at the chip's peak rates and with no time for communication.

    The compiler's own counts are of no use here: they take a loop's body once.
    """
    decoder, config = rig.policy.decoder, rig.policy.decoder.config
    layers, head = _count(decoder.layers), config.vocab_size * config.width
    per_key = 2 * config.layers * config.heads * config.head_dim  # Multiplications for one query and one key.
    tokens, seen = program.rows * program.length, min(typical.prompt + typical.response, program.length) / 2
    traffic, work = float(bytes_per_chip(program.arguments)), 0.0
    if program.kind == "ViT":
        work = tokens * _count(rig.tower)
    elif program.kind == "prefill":
        work = tokens * (layers + per_key * program.length / 2)
    elif program.kind == "step":
        passes = 1 + rig.config.train.remat + (1 if rig.config.lora.rank else 2)
        work = passes * tokens * (layers + head + per_key * seen)
    elif program.kind == "decode":
        policy, trunks, _, suffixes, *_ = program.arguments
        work = program.rows * (layers + head)
        traffic = bytes_per_chip(policy) + bytes_per_chip(trunks) * min(typical.prompt / program.length, 1)
        traffic += bytes_per_chip(suffixes) * typical.response / 2 / rig.config.response.max_tokens
    elif program.kind == "layout":
        traffic += sum(x.size for x in jax.tree.leaves(program.arguments[0])) * rig.dtype.itemsize / rig.host_mesh.size
    else:
        traffic *= 2  # An update writes what it reads.
    return max(2 * work / (program.mesh or rig.mesh).size / chip.flops, traffic / chip.bandwidth)


def real_shares(rig: Rig, typical: Typical) -> dict[str, float]:
    """The share of real tokens that the packer reaches in a step, with ordinary prompts and no group tied."""
    config, hosts = rig.config, rig.mesh.size // rig.host_mesh.size
    trunk = blank_trunk(rig, typical.prompt, min(config.model.max_image_tokens, typical.prompt // 2))
    shares = {}
    for stage, branches in (("sft", 1), ("rl", config.rl.group_size)):
        tree, batch = (
            Tree(trunk, (Branch(np.zeros(typical.response, np.int32), 1.0),) * branches),
            config[stage].batch_size,
        )
        busiest = plans([tree] * math.ceil(batch / hosts), rig.trainer(None).shapes)
        shape, rows = fewest_places([{shape: len(rows) for shape, rows in busiest.items()}])
        shares[stage] = batch * places(tree) / (hosts * rows * shape.length)
    return shares


def _count(weights: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(weights))
