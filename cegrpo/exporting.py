"""Writes a policy as a Hugging Face folder, on a disk or in a bucket."""

import functools
import json
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from flax import nnx
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

import flaxvlm
from cegrpo import hosts, paths
from cegrpo.prompter import INSTRUCTION_FILE, Prompter
from cegrpo.rig import Rig
from flaxvlm import lora
from flaxvlm.layers import cast_dtype, map_weights
from flaxvlm.model import LanguageModel, Model


def export(rig: Rig, prompter: Prompter, policy: LanguageModel, destination: epath.Path) -> None:
    """In the dtype in which it was run. Merged adapters are float32, since bfloat16 would round most of them away."""
    model = Model(prompter.tower, policy)
    if hosts.count() > 1:
        with hosts.together("gathering the weights"):
            model = map_weights(lambda _, param: _on_first_host(param, cast_dtype(param, rig.dtype)), model)
    if not hosts.leads():
        return
    if paths.names(destination):
        raise FileExistsError(f"{destination} is not empty: export to a new folder")
    model, dtype = (lora.merged(model), jnp.float32) if rig.config.lora.rank else (model, rig.dtype)
    note = json.dumps({"format": 1, "instruction": prompter.instruction}, indent=2)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "export") if paths.in_bucket(destination) else Path(destination)
        flaxvlm.export(model, prompter.processor, folder, dtype)
        (folder / INSTRUCTION_FILE).write_text(note + "\n", encoding="utf-8")
        if paths.in_bucket(destination):  # Nothing loads a folder until its config is there.
            for file in sorted(folder.iterdir(), key=lambda file: file.name == "config.json"):
                with paths.blob(destination / file.name) as blob:
                    blob.upload_from_filename(file)


def _on_first_host(param: nnx.Param, dtype: DTypeLike) -> np.ndarray | None:
    """Gathers a weight into that host's memory a layer at a time, as a whole stack may not fit on a chip."""
    array, parts = param.get_value(), []
    everywhere = NamedSharding(array.sharding.mesh, jax.P())
    for layer in range(len(array)) if param.stacked else [None]:
        part = jax.block_until_ready(_gathered(array, layer, dtype, everywhere))
        if hosts.leads():
            parts.append(np.asarray(part))
    if not parts:
        return None
    return np.stack(parts) if param.stacked else parts[0]


@functools.partial(jax.jit, static_argnames=("dtype", "sharding"))
def _gathered(array: jax.Array, layer: int | None, dtype: DTypeLike, sharding: NamedSharding) -> jax.Array:
    return jax.lax.with_sharding_constraint((array if layer is None else array[layer]).astype(dtype), sharding)
