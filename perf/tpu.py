"""What the TPU's compiler makes of a config: the work that its programs do, over the work that they cannot avoid.

These are counts from the compiled text. They are not speeds, and no TPU is used. It needs the `tpu` extra.
"""

import argparse
import json
import math
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np

from cegrpo.fit.slices import GIB, Slice
from perf import hlo

PRODUCTS = {"flash_forward": 2, "flash_queries": 3, "flash_keys": 4}  # Matmuls for each pair of blocks.


def step_figures(rig: Any, program: Any, text: str, trunk: int, response: int) -> dict[str, float]:
    """Each row holds as many whole groups as fit, none of them tied, and half of a trunk is an image."""
    import jax

    from cegrpo.fit.programs import blank_trunk
    from cegrpo.training import flops
    from cegrpo.training.losses import chunk_size
    from cegrpo.training.packing import pack, places
    from cegrpo.trees import Branch, Tree
    from flaxvlm import flash

    config, shape = rig.policy.decoder.config, max(rig.trainer(None).shapes, key=lambda shape: shape.length)
    branches = (Branch(np.zeros(response, np.int32), 1.0),) * rig.config.rl.group_size
    tree = Tree(blank_trunk(rig, trunk, min(trunk // 2, rig.config.model.max_image_tokens)), branches)
    trees = [tree] * (shape.length // places(tree))
    if not trees:
        raise ValueError(f"A group of {places(tree)} tokens does not fit a row of {shape.length}")
    (batch,) = pack(trees * shape.rows, [shape])
    rows, scored = program.rows / rig.mesh.size, int(np.count_nonzero(batch.weights[0]))

    with jax.set_mesh(rig.mesh):
        chunks = math.ceil(scored / chunk_size((program.rows, shape.length), config.vocab_size, rig.dtype))

    block = flash.plan_for("tpu", rig.dtype).forward.own
    begin, end = jax.numpy.arange(shape.length)[None], jax.numpy.asarray(batch.inputs.end[:1])
    met = np.count_nonzero(flash.meetings(begin, end, block, block))
    product = rows * met * config.heads * 2 * block**2 * config.head_dim
    executed = list(hlo.executed(hlo.parse(text), lambda _: chunks))  # Only the head's loop has no fixed bound.
    matmuls = sum(times * hlo.matmul_flops(x) for x, times in executed)
    attention = product * sum(times * PRODUCTS.get(x.name.split(".")[0], 0) for x, times in executed)
    useful = rows * flops.training(rig.policy, trees)
    return {
        "ratio": (matmuls + attention) / useful,
        "matmul_flops": matmuls,
        "attention_flops": attention,
        "useful_flops": useful,
        "real_share": len(trees) * places(tree) / shape.length,
    }


def decode_figures(rig: Any, program: Any, text: str, trunk: int, response: int) -> dict[str, float]:
    """All slots are live, in whole groups, and their lengths are spread evenly from 0 to `response`."""
    from cegrpo.sampling.cache import block_size
    from cegrpo.training import flops

    _, trunks, _, suffixes, *_ = program.arguments
    longest = {
        cache.keys.sharding.shard_shape(cache.keys.shape): n for cache, n in ((trunks, trunk), (suffixes, response))
    }

    def blocks(loop: hlo.Instruction) -> int:
        """A loop that holds both caches is that over tokens. One that holds a single cache reads it by blocks."""
        held = {array.shape for array in loop.results} & set(longest)
        if len(held) == 2:
            return 1
        (shape,) = held
        return math.ceil(longest[shape] / block_size(shape[3]))

    loops = [x for x in hlo.parse(text) if x.opcode == "while"]
    moved = sum(times * hlo.hbm_bytes(x) for x, times in hlo.executed(loops, blocks))
    cached = program.rows / rig.config.rl.group_size * trunk + program.rows * response / 2
    needed = flops.decode_bytes(rig.policy, cached, rig.dtype) / program.mesh.size
    return {"ratio": moved / needed, "bytes": moved, "needed_bytes": needed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="paper")
    parser.add_argument("--topology", default="v6e-64")
    parser.add_argument("--trunk", type=int, default=1024, help="tokens")
    parser.add_argument("--response", type=int, default=1792, help="tokens")
    parser.add_argument("--only", choices=("step", "decode"))
    args = parser.parse_args()
    devices = Slice.named(args.topology).devices()  # Before JAX is imported.

    import cegrpo
    from cegrpo.fit.assess import rig_for
    from cegrpo.fit.programs import programs

    config = cegrpo.load_config(args.config)
    config.model.attention = "flash"  # Its blocks are the ones that `step_figures` counts.
    rig, found = rig_for(config, devices), {}
    largest = {program.kind: program for program in programs(rig)}
    for kind, figures in (("step", step_figures), ("decode", decode_figures)):
        if args.only in (None, kind):
            compiled: Any = largest[kind].lower().compile()
            found[kind] = figures(rig, largest[kind], compiled.as_text(), args.trunk, args.response)
            found[kind]["peak_gib"] = compiled.memory_analysis().peak_memory_in_bytes / GIB
    print(json.dumps(found, indent=2))


if __name__ == "__main__":
    main()
