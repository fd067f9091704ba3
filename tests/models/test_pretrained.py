import json
import math
from pathlib import Path
from unittest import mock

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import transformers
from PIL import Image

import flaxvlm
from flaxvlm import hf, qwen3vl
from flaxvlm.errors import ModelError
from flaxvlm.sharding import make_mesh
from tiny import tiny_config

WEIGHTS = "model.safetensors"
NORM = "model.language_model.norm.weight"
EMBEDDINGS = "model.language_model.embed_tokens.weight"


def read_json(path):
    return json.loads(path.read_bytes())


def edit_config(folder, edit):
    config = read_json(folder / "config.json")
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, edit):
    tensors = safetensors.numpy.load_file(folder / WEIGHTS)
    edit(tensors)
    safetensors.numpy.save_file(tensors, folder / WEIGHTS)


def assert_same_weights(model, other):
    jax.tree.map(np.testing.assert_array_equal, model, other)


@pytest.fixture(scope="module")
def model(untied):
    return flaxvlm.load(untied, make_mesh(devices=jax.devices()[:1]))


@pytest.fixture(autouse=True)
def hub(monkeypatch, untied):
    download = mock.Mock(return_value=str(untied))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    yield download
    hf._download.cache_clear()


@pytest.mark.parametrize(
    ("size", "parameters", "vision", "tensors"),
    [
        ("2B", 2_127_532_032, 406_957_056, 625),
        ("4B", 4_437_815_808, 415_347_712, 713),
        ("8B", 8_767_123_696, 576_388_336, 750),
        ("32B", 33_357_390_064, 595_266_800, 1058),
    ],
)
def test_published_configs_give_the_reference_counts(size, parameters, vision, tensors, shared_data):
    abstract = qwen3vl.build(read_json(shared_data / "qwen3vl" / size / "config.json"))
    sizes = {name: math.prod(shape) for name, shape in hf._shapes(qwen3vl, abstract).items()}
    assert (sum(sizes.values()), len(sizes)) == (parameters, tensors)
    assert sum(count for name, count in sizes.items() if name.startswith("model.visual.")) == vision
    assert abstract.language.decoder.config.rotary.axes == (0, 1, 2) * 20 + (0,) * 4


def test_both_forms_of_config_mean_the_same():
    new = transformers.Qwen3VLConfig.from_dict(tiny_config()).to_dict()
    assert "rope_scaling" not in new["text_config"]
    assert jax.tree.structure(qwen3vl.build(new)) == jax.tree.structure(qwen3vl.build(tiny_config()))


@pytest.mark.parametrize("shape", [{"fsdp": 4}, {"fsdp": 2, "tensor": 2}])
def test_a_mesh_shares_out_the_same_weights(shape, untied, model):
    sharded = flaxvlm.load(untied, make_mesh(**shape))
    assert_same_weights(sharded, model)
    large = [array for array in jax.tree.leaves(sharded) if array.size > 500]
    assert len(large) > 20
    assert all(array.addressable_shards[0].data.size <= array.size // shape["fsdp"] for array in large)
    assert sharded.language.decoder.layers.mlp.up_proj.weight.get_value().addressable_shards[0].data.size == 3840


def test_a_mesh_must_fit_the_devices():
    with pytest.raises(ValueError, match="does not fit 4 device"):
        make_mesh(tensor=3)


def test_an_export_equals_its_source(untied, processor, tmp_path):
    flaxvlm.export(flaxvlm.load(untied), processor, tmp_path / "new/export")
    exported = {file.name: file.read_bytes() for file in (tmp_path / "new/export").iterdir()}
    assert exported == {file.name: file.read_bytes() for file in untied.iterdir()}
    assert len({file.stat().st_mode for file in (tmp_path / "new/export").iterdir()}) == 1


def test_several_files_and_back_to_one(model, processor, tmp_path):
    with mock.patch.object(hf, "FILE_BYTES", 200_000):
        flaxvlm.export(model, processor, tmp_path / "several")
    index = read_json(tmp_path / "several" / hf.INDEX)
    assert len(set(index["weight_map"].values())) > 2
    assert index["metadata"]["total_size"] == sum(array.nbytes for array in jax.tree.leaves(model))
    assert_same_weights(flaxvlm.load(tmp_path / "several"), model)
    flaxvlm.export(model, flaxvlm.load_processor(tmp_path / "several"), tmp_path / "one")
    assert_same_weights(flaxvlm.load(tmp_path / "one"), model)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_bfloat16_files(dtype, model, processor, tmp_path):
    flaxvlm.export(model, processor, tmp_path, jnp.bfloat16)
    assert read_json(tmp_path / "config.json")["text_config"]["dtype"] == "bfloat16"
    loaded = flaxvlm.load(tmp_path, dtype=dtype)
    assert {array.dtype for array in jax.tree.leaves(loaded)} == {jnp.dtype(dtype)}
    assert_same_weights(loaded, jax.tree.map(lambda array: np.asarray(array, jnp.bfloat16).astype(dtype), model))


@pytest.mark.parametrize("form", ["size", "max_pixels", "nested", "both files"])
def test_the_export_keeps_the_pixel_budget(form, folder, model, tmp_path):
    flat, exported = folder / "preprocessor_config.json", tmp_path / "export"
    if form == "max_pixels":
        flat.write_text(json.dumps(read_json(flat) | {"min_pixels": 4096, "max_pixels": 16_384}))
    elif form != "size":
        (folder / "processor_config.json").write_text(json.dumps({"image_processor": read_json(flat)}))
    if form == "nested":
        flat.unlink()
    flaxvlm.export(model, flaxvlm.load_processor(folder, max_image_tokens=50), exported)
    if form == "both files":
        (exported / "processor_config.json").unlink()  # For readers that know only the older file.
    image = Image.new("RGB", (800, 600))
    theirs = transformers.Qwen2VLImageProcessorPil.from_pretrained(exported)([image], return_tensors="np")
    assert theirs.image_grid_thw.tolist() == [[1, 12, 16]]
    assert len(flaxvlm.load_processor(exported).prompt("", image).image_at) == 48


def test_export_overwrites_nothing(folder, model, processor):
    with pytest.raises(FileExistsError, match="not empty"):
        flaxvlm.export(model, processor, folder)


def test_an_export_onto_a_file_or_below_one_is_refused(model, processor, tmp_path):
    (tmp_path / "file").touch()
    for destination in (tmp_path / "file", tmp_path / "file/export"):
        with pytest.raises(ModelError, match=f"Cannot write {destination}"):
            flaxvlm.export(model, processor, destination)


@pytest.mark.parametrize("kind", [OSError, safetensors.SafetensorError])
def test_a_failed_export_leaves_nothing(kind, model, processor, tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors.numpy, "save_file", mock.Mock(side_effect=kind("No space left")))
    with pytest.raises(ModelError, match="No space left"):
        flaxvlm.export(model, processor, tmp_path / "export")
    assert not list(tmp_path.iterdir())


def test_export_refuses_the_processor_of_another_model(model, tied, tmp_path):
    with pytest.raises(ValueError, match="describes another model"):
        flaxvlm.export(model, flaxvlm.load_processor(tied), tmp_path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop("lm_head.weight"), "lm_head.weight is missing"),
        (lambda tensors: tensors.update(extra=tensors[NORM].copy()), "extra is left over"),
        (lambda tensors: tensors.update({NORM: tensors[NORM][:8]}), r"norm.weight has shape \(8,\), not \(48,\)"),
    ],
)
def test_tensors_must_fit_the_config(edit, message, folder):
    edit_tensors(folder, edit)
    with pytest.raises(ValueError, match=message):
        flaxvlm.load(folder)


@pytest.mark.parametrize("keep", [0, 100, -1])
def test_a_truncated_file_is_named(keep, folder):
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:keep])
    with pytest.raises(ValueError, match="safetensors is damaged or incomplete"):
        flaxvlm.load(folder)


@pytest.mark.parametrize("damage", ["missing", "cut short", "a list", "a folder"])
@pytest.mark.parametrize("name", ["config.json", "preprocessor_config.json", "tokenizer.json", WEIGHTS])
def test_a_file_that_cannot_be_used_is_an_error_of_one_line(name, damage, folder):
    file = folder / name
    content = file.read_bytes()
    file.unlink()
    if damage == "a folder":
        file.mkdir()
    elif damage != "missing":
        file.write_bytes(content[:50] if damage == "cut short" else b"[]")
    with pytest.raises(ModelError, match=str(folder)) as error:
        flaxvlm.load(folder) if name == WEIGHTS else flaxvlm.load_processor(folder)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("template", [None, "", "{% if"])
def test_a_missing_or_broken_chat_template_is_refused(folder, template):
    (folder / "chat_template.jinja").unlink()
    if template is not None:
        (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(ModelError, match="chat template"):
        flaxvlm.load_processor(folder)


def test_the_nested_tying_flag_does_not_decide(folder, model):
    edit_config(folder, lambda config: config["text_config"].update(tie_word_embeddings=True))
    assert_same_weights(flaxvlm.load(folder), model)


def test_a_tied_model_may_store_a_copy_of_its_head_but_no_other(folder):
    edit_config(folder, lambda config: config.update(tie_word_embeddings=True))
    with pytest.raises(ValueError, match="differs from the embeddings"):
        flaxvlm.load(folder)
    edit_tensors(folder, lambda tensors: tensors.update({"lm_head.weight": tensors[EMBEDDINGS].copy()}))
    assert flaxvlm.load(folder).language.decoder.lm_head is None


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda config: config.update(model_type="qwen3_vl_moe"), "Mixture-of-experts models are not supported"),
        (lambda config: config.update(model_type="llava"), "'llava' is not supported"),
        (lambda config: config.update(vision_config=None), "its vision_config is no JSON object"),
        (lambda config: config["text_config"].pop("head_dim"), r"config\.json has no 'head_dim'"),
        (lambda config: config["text_config"].update(hidden_size="48"), "text_config.hidden_size='48'"),
        (lambda config: config["text_config"].pop("rope_theta"), "states no rope_theta"),
        (lambda config: config["text_config"]["rope_scaling"].update(rope_type="yarn"), "rope_type='yarn'"),
        (lambda config: config["text_config"]["rope_scaling"].update(type="yarn"), "type='yarn'"),
        (lambda config: config["vision_config"].update(hidden_act="silu"), "hidden_act='silu'"),
    ],
)
def test_unsupported_models_are_refused_before_their_weights_download(edit, message, folder, hub):
    edit_config(folder, edit)
    hub.return_value = str(folder)
    with pytest.raises(ModelError, match=message):
        flaxvlm.load("owner/name")
    assert not any("*.safetensors" in call.kwargs["allow_patterns"] for call in hub.call_args_list)


def test_a_hub_id(hub, model, untied):
    assert flaxvlm.load_processor("owner/name").folder == untied
    hub.assert_called_once_with("owner/name", allow_patterns=hf.SIDE_FILES)
    assert_same_weights(flaxvlm.load("owner/name"), model)
    assert "*.safetensors" in hub.call_args.kwargs["allow_patterns"]


def test_weights_that_were_downloaded_load_again_without_the_hub(hub, model):
    flaxvlm.load("owner/name")
    hub.side_effect = OSError("offline")
    assert_same_weights(flaxvlm.load("owner/name"), model)


@pytest.mark.parametrize("kind", [OSError, RuntimeError])
def test_a_hub_that_fails_is_reported(hub, kind):
    hub.side_effect = kind("offline")
    with pytest.raises(FileNotFoundError, match=r"owner/name is no folder.*offline"):
        flaxvlm.load("owner/name")


@pytest.mark.parametrize("source", ["modle", "runs/modle", "./a/b", "../b", "/b", "a/b/c", "a/b/", "~/b", Path("a/b")])
def test_a_mistyped_path_never_reaches_the_hub(source, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    with pytest.raises(FileNotFoundError, match="There is no model folder"):
        flaxvlm.load(source)
    hub.assert_not_called()
