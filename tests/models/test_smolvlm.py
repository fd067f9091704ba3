"""SmolVLM against transformers, and `cegrpo verify`, which makes that comparison for any family."""

import importlib.util
import json
import shutil
from unittest import mock

import huggingface_hub
import jax
import numpy as np
import pytest
from PIL import Image

import flaxvlm
from cegrpo.cli.main import main
from cegrpo.data.images import open_image
from cegrpo.runtime import startup
from cegrpo.runtime.errors import UserError
from flaxvlm.hf import abstract_model, published_model, reference_processor
from flaxvlm.params import map_weights
from flaxvlm.smolvlm import processing
from in_process import refusal
from parity import import_torch

PUBLISHED = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def published():
    weights = huggingface_hub.try_to_load_from_cache(PUBLISHED, "model.safetensors")
    if not isinstance(weights, str):
        pytest.skip(f"needs the published weights: run `hf download {PUBLISHED} --exclude 'onnx/*'`")
    return weights.removesuffix("model.safetensors")


@pytest.fixture
def picture(tmp_path):
    import_torch()
    noise(70, 111).save(tmp_path / "image.png")
    return tmp_path / "image.png"


def noise(height, width):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 4), np.uint8))


def verify(capsys, model, image, *flags):
    status = main(["verify", f"--model={model}", f"--image={image}", "--json", *flags])
    return status, json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("size", [(70, 111), (301, 97), (50, 50), (2, 390)])
def test_ids_and_pixels_equal_those_of_transformers(smol, size):
    prompt = flaxvlm.load_processor(smol).prompt("Find x.", noise(*size))
    theirs = reference_processor(smol)(text=["User:<image>Find x.<end_of_utterance>Assistant:"], images=[noise(*size)])
    assert prompt.ids.tolist() == theirs["input_ids"][0]
    assert prompt.image_at.tolist() == np.flatnonzero(prompt.ids == 259).tolist() == [7, 8, 9, 10]
    (patches,) = prompt.images
    pixels = patches.values[np.argsort(patches.places)].reshape(8, 8, 3, 4, 4).transpose(2, 0, 3, 1, 4)
    np.testing.assert_allclose(pixels.reshape(3, 32, 32), theirs["pixel_values"][0][0], atol=1e-6)


def test_no_vision_token_may_be_generated_or_typed(smol):
    processor = flaxvlm.load_processor(smol)
    assert np.flatnonzero(~processor.tokenizer.allowed).tolist() == list(range(257, 272))
    prompt = processor.prompt("<image><global-img>")
    assert not prompt.images and prompt.ids.max() == 256


@pytest.mark.slow
@pytest.mark.parametrize("family", ["smol", "untied"])
def test_verify_passes_each_family_with_a_system_prompt_and_two_images_amid_the_text(family, request, picture, capsys):
    noise(130, 60).save(other := picture.with_name("other.png"))
    chat = (f"--image={other}", "--system=Be brief.", "--question=Is <image> like <image>?")
    flags = ("--max_new_tokens=6", "--tolerance=3e-5", *chat)
    status, found = verify(capsys, request.getfixturevalue(family), picture, *flags)
    assert (status, found["passed"], found["tokens"]) == (0, True, 6)


@pytest.mark.slow
def test_verify_fails_a_port_that_skips_the_first_resize(smol, picture, capsys, monkeypatch):
    monkeypatch.setattr(processing, "with_longest_side", lambda width, height, _: (width, height))
    status, found = verify(capsys, smol, picture, "--max_new_tokens=6")
    assert (status, found["same_prompt"], found["close_logits"]) == (1, True, False)


@pytest.mark.slow
def test_verify_fails_a_port_with_another_prompt(smol, picture, capsys, monkeypatch):
    monkeypatch.setattr(processing, "_WHOLE", "<row_1_col_1>")
    status, found = verify(capsys, smol, picture, "--max_new_tokens=6")
    assert (status, found["same_prompt"]) == (1, False)


@pytest.mark.parametrize("command", ["generate", "verify"])
def test_a_tpu_that_did_not_start_is_not_replaced_by_the_cpu(command, smol, picture, monkeypatch):
    monkeypatch.setattr(startup, "refuse_cpu_fallback", mock.Mock(side_effect=UserError("The TPU did not start")))
    assert "did not start" in refusal(command, f"--model={smol}", f"--image={picture}", "--question=Why?")


def test_verify_names_the_extra_that_it_needs(smol, capsys, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "torch" else find_spec(name, *rest)
    )
    assert main(["verify", f"--model={smol}", "--image=any.png"]) == 1
    assert "pip install torch" in capsys.readouterr().err


@pytest.mark.slow
def test_an_export_answers_in_transformers_as_here_with_no_setting_given(smol, picture, tmp_path, capsys):
    import transformers

    changed = map_weights(lambda _, param: 1.1 * param[...], flaxvlm.load(smol))
    flaxvlm.export(changed, flaxvlm.load_processor(smol), tmp_path / "export")
    assert transformers.AutoProcessor.from_pretrained(tmp_path / "export").image_processor.do_image_splitting is False
    assert verify(capsys, tmp_path / "export", picture, "--max_new_tokens=6")[0] == 0


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", lambda c: c["vision_config"].update(image_size=108), "27 patches a side"),
        ("config.json", lambda c: c["text_config"].update(model_type="mistral"), "only 'llama'"),
        ("config.json", lambda c: c["text_config"].update(rope_scaling={"rope_type": "llama3"}), "rope_type"),
        ("preprocessor_config.json", lambda c: c.update(do_normalize=False), "do_normalize=False"),
        ("preprocessor_config.json", lambda c: c["max_image_size"].update(longest_edge=64), "to 64 pixels"),
    ],
)
def test_what_the_port_would_get_wrong_is_refused(smol, tmp_path, file, change, message):
    folder = shutil.copytree(smol, tmp_path / "model")
    change(content := json.loads((folder / file).read_bytes()))
    (folder / file).write_text(json.dumps(content))
    with pytest.raises(ValueError, match=message):
        abstract_model(folder), flaxvlm.load_processor(folder)


def test_a_limit_below_the_one_image_size_is_refused(smol):
    with pytest.raises(ValueError, match="is 4 tokens, over max_image_tokens=3"):
        flaxvlm.load_processor(smol, 3)


def test_the_known_sizes_are_the_published_ones(published):
    known, real = published_model(PUBLISHED), abstract_model(published)
    assert jax.tree.flatten(known) == jax.tree.flatten(real)
    assert sum(leaf.size for leaf in jax.tree.leaves(real)) == 256_484_928


@pytest.mark.slow
def test_the_published_weights_answer_as_in_transformers_on_a_real_diagram(published, shared_data, picture, cli):
    diagram = shared_data / "geometry3k/test/2401/img_diagram.png"
    assert open_image(diagram).width != open_image(diagram).height
    found = cli("verify", f"--model={published}", f"--image={diagram}")
    assert found["passed"] and found["tokens"] == 32 and found["logit_error"] < 1e-3
    assert "triangle" in found["text"]
