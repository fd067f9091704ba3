"""The recipe of the untrained model that learns chains: `python -m cegrpo.playground.small FOLDER`.

It has a tenth of the base model's weights, so that a study can afford hundreds of runs.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

import flaxvlm
from cegrpo.playground import blueprint, chains

VOCAB_SIZE = 384
WORDS = r"\d+:|[ +]\d|</?[a-z]+>\n?| ?[a-z]+\n?|\n"
CONFIG: dict[str, Any] = blueprint.CONFIG | {
    "text_config": blueprint.CONFIG["text_config"]
    | {
        "vocab_size": VOCAB_SIZE,
        "num_hidden_layers": 2,
        "hidden_size": 64,
        "intermediate_size": 128,
        "head_dim": 16,
        "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [4, 2, 2]},
    },
    # No chain has an image, so the tower is the least that will load.
    "vision_config": blueprint.CONFIG["vision_config"]
    | {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 64},
}


def write(destination: Path) -> None:
    texts = ["user\n", "assistant\n"] * 200
    for problem in chains.problems(f"{chains.MOST_STEPS}-sft", 200):
        texts += [problem.question, problem.trace or ""]
    with tempfile.TemporaryDirectory() as scratch:
        blueprint.write_folder(Path(scratch), CONFIG, blueprint.train_tokenizer(texts, WORDS, VOCAB_SIZE))
        model = blueprint.initial_model(np.random.default_rng(0), CONFIG)
        flaxvlm.export(model, flaxvlm.load_processor(Path(scratch)), destination, jnp.bfloat16)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the model")
    folder = parser.parse_args().folder
    if folder.exists():
        parser.error(f"{folder} exists already")
    write(folder)
