import os
import types
from pathlib import Path

import pytest

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(scope="session")
def shared_data():
    """Third-party samples that live beside the checkout."""
    path = Path(__file__).parents[2] / "shared" / "data"
    if not path.is_dir():
        pytest.skip("needs the third-party samples in ../shared/data")
    return path


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    from tiny import write_tiny_model

    return write_tiny_model(tmp_path_factory.mktemp("tiny") / "model")


@pytest.fixture(scope="session")
def world(tiny_folder):
    """A tiny model on one device, its processor, and three trunks."""
    import flaxvlm
    import plain

    model, processor = flaxvlm.load(tiny_folder, plain.one_device()), flaxvlm.load_processor(tiny_folder)
    return types.SimpleNamespace(
        model=model,
        policy=model.language,
        processor=processor,
        tokenizer=processor.tokenizer,
        allowed=processor.tokenizer.allowed,
        trunks=plain.make_trunks(model, processor),
    )
