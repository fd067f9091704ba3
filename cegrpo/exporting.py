"""Writes a policy as a Hugging Face folder, on a disk or in a bucket."""

import json
import tempfile
from pathlib import Path

import jax.numpy as jnp
from etils import epath

import flaxvlm
from cegrpo import hosts, paths
from cegrpo.prompter import INSTRUCTION_FILE, Prompter
from cegrpo.rig import Rig
from cegrpo.sampling.layout import for_decoding
from flaxvlm import lora
from flaxvlm.model import LanguageModel, Model


def export(rig: Rig, prompter: Prompter, policy: LanguageModel, destination: epath.Path) -> None:
    """In the dtype in which it was run. Merged adapters are float32, since bfloat16 would round most of them away."""
    if hosts.count() > 1:
        with hosts.together("gathering the weights"):
            policy = for_decoding(policy, rig.dtype)
    if not hosts.leads():
        return
    if paths.names(destination):
        raise FileExistsError(f"{destination} is not empty: export to a new folder")
    policy, dtype = (lora.merged(policy), jnp.float32) if rig.config.lora.rank else (policy, rig.dtype)
    note = json.dumps({"format": 1, "instruction": prompter.instruction}, indent=2)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "export") if paths.in_bucket(destination) else Path(destination)
        flaxvlm.export(Model(prompter.tower, policy), prompter.processor, folder, dtype)
        (folder / INSTRUCTION_FILE).write_text(note + "\n", encoding="utf-8")
        if paths.in_bucket(destination):  # Nothing loads a folder until its config is there.
            for file in sorted(folder.iterdir(), key=lambda file: file.name == "config.json"):
                with paths.blob(destination / file.name) as blob:
                    blob.upload_from_filename(file)
