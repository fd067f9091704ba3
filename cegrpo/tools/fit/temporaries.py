"""Estimates of the bytes that a program takes on each chip beyond its arguments.

Those of prefill and decoding are in `sampling.memory`, since a run sizes its cache by them.
"""

import jax
import jax.numpy as jnp

from cegrpo.sampling.memory import bytes_per_chip
from cegrpo.stages.setup import Setup
from cegrpo.training.logprobs import chunk_size
from flaxvlm.model import LanguageModel
from flaxvlm.params import abstract_sharded, trainable
from flaxvlm.sharding import shard_count

# Both are fitted to what the TPU's compiler gave for the 8B's step on v6e-64.
MASK_BYTES = 12  # What splash stores for each pair of a row's tokens, forward and backward.
LAYER_ARRAYS = 9  # Alive in one layer's backward pass, of the model's width and of the MLP's each.


def tower_bytes(setup: Setup, rows: int, length: int) -> int:
    """A block's activations, the features, and the mask."""
    (heads, dim), (streams, _) = setup.tower.head_shape, setup.tower.feature_shape
    return rows * length // setup.mesh.size * ((16 + streams) * heads * dim * setup.dtype.itemsize + 2 * length)


def layout_bytes(setup: Setup, moving: LanguageModel) -> int:
    """The new copy, its largest array once more while that is gathered, and the weights as cast where they lay."""
    copy, cast = (
        abstract_sharded(moving, setup.decoding_mesh, setup.dtype),
        abstract_sharded(moving, setup.mesh, setup.dtype),
    )
    return bytes_per_chip((copy, cast)) + _largest(copy)


def step_bytes(setup: Setup, rows: int, length: int, backward: bool = True) -> int:
    """Of a micro-batch. The head's part and the layers' are added up, though the compiler may overlap them."""
    config, tensor, size = setup.policy.decoder.config, setup.mesh.shape["tensor"], setup.dtype.itemsize
    shards = shard_count(setup.mesh, "batch")
    own_rows, head = rows // shards, config.vocab_size * config.width // tensor
    tokens, layer = own_rows * length, (config.width + config.mlp_width // tensor) * size

    cast = bytes_per_chip(trainable(abstract_sharded(setup.policy, setup.mesh, setup.dtype)))
    gathered_head = head * size if shards > 1 else 0
    logits = 2 * own_rows * chunk_size((own_rows, length), config.vocab_size, setup.dtype) * config.vocab_size * 4
    mask = MASK_BYTES * tokens * length if setup.policy.kernel == "splash" else 0
    forward = cast + gathered_head + logits // tensor
    if not backward:
        return forward + mask // 3 + 3 * tokens * layer

    saved = config.width  # Each layer's input, and without remat also the results of its matmuls and attention.
    if not setup.config.train.remat:
        saved += config.width + 2 * (config.mlp_width + (config.heads + config.kv_heads) * config.head_dim) // tensor
    gradients = cast + (0 if setup.config.lora.rank else head * jnp.float32.dtype.itemsize)
    return forward + gradients + mask + tokens * (config.layers * saved * size + LAYER_ARRAYS * layer)


def update_bytes(setup: Setup) -> int:
    """The state is updated in place, an array at a time."""
    return 2 * _largest(trainable(setup.policy))


def _largest(weights: LanguageModel) -> int:
    return max(map(bytes_per_chip, jax.tree.leaves(weights)))
