"""Another run's folder as `model.source`."""

import dataclasses
import itertools
import json
import shutil

import jax
import numpy as np
import pytest

import cegrpo
import flaxvlm
import plain
from cegrpo.runtime import files, folders
from cegrpo.runtime.errors import UserError
from cegrpo.runtime.workdir import Workdir
from cegrpo.stages import inputs, lora_tokens, opening, progress
from cegrpo.stages.export import export
from cegrpo.stages.opening import Weights
from cegrpo.stages.setup import Setup
from cegrpo.stages.source import open_source
from cegrpo.tasks.geometry.reward import GEOMETRY
from cegrpo.training.checkpoints import Checkpoints, _by_name
from flaxvlm.hf import abstract_model
from flaxvlm.params import map_weights, merge, trainable
from flaxvlm.tokenizer import Message
from in_process import command
from parity import TALL, WIDE


def setup_of(source, path, rank=0, **prompt):
    config, workdir = cegrpo.load_config("smoke"), Workdir(path)
    config.model.source, config.lora.rank = str(source), rank
    config.prompt.update(prompt)
    source = open_source(str(source), workdir)
    token_ids = lora_tokens.token_ids(config, GEOMETRY, source.location)
    setup = Setup.of(
        config, abstract_model(source.location), token_ids, plain.one_device(), jax.devices()[0], 1, 1, source
    )
    workdir.create(config.to_dict())
    source.keep()
    return setup, workdir


def train(setup, workdir, stage="sft", step=1):
    """Stands for a stage: it leaves best weights that differ from all before."""
    rng, start = np.random.default_rng([step, len(stage)]), setup.load_policy()
    trained = map_weights(lambda _, p: p[...] + 0.02 * rng.standard_normal(p.shape, np.float32), trainable(start))
    with Checkpoints(workdir.checkpoints(stage, "best")) as best:
        best.save(step, trained, reward=0.0)
    progress.finish(setup.config, workdir, stage)
    return Weights(merge(trained, start), stage, step)


def assert_same(policy, expected):
    found, expected = _by_name(policy), _by_name(expected)
    assert found.keys() == expected.keys()
    for name, array in found.items():
        np.testing.assert_allclose(np.asarray(array, float), np.asarray(expected[name], float), atol=1e-6, err_msg=name)


@pytest.mark.slow
def test_a_run_gives_what_its_export_gives_through_a_chain_of_runs(tiny_folder, tmp_path):
    first, first_folder = setup_of(tiny_folder, tmp_path / "first", instruction="Draw.", system="Be brief.")
    full = train(first, first_folder)
    second, second_folder = setup_of(first_folder.path, tmp_path / "second", rank=2)
    head = second.load_policy().decoder.embed_tokens.weight[...]
    np.testing.assert_array_equal(head, full.policy.decoder.embed_tokens.weight[...].astype("bfloat16"))
    train(second, second_folder)
    adapted = train(second, second_folder, "rl", 3)
    export(second, adapted, files.locate(tmp_path / "export"))
    with pytest.raises(UserError, match="PEFT cannot load"):
        export(second, adapted, files.locate(tmp_path / "adapter"), adapter=True)

    shutil.rmtree(first_folder.path)
    third, _ = setup_of(second_folder.path, tmp_path / "third")
    exported = flaxvlm.load(tmp_path / "export", plain.one_device())
    assert_same(third.load_policy(), exported.language)
    assert_same(third.load_tower(), exported.tower)
    from_export, _ = setup_of(tmp_path / "export", tmp_path / "fourth")
    assert (third.instruction, third.system) == (from_export.instruction, from_export.system) == ("Draw.", "Be brief.")


def test_a_run_keeps_its_start_when_the_other_trains_on(tiny_folder, tmp_path):
    first, first_folder = setup_of(tiny_folder, tmp_path / "first")
    with pytest.raises(UserError, match="no trained weights yet"):
        open_source(str(first_folder.path))
    start = train(first, first_folder).policy
    before, _ = setup_of(first_folder.path, tmp_path / "second")
    not_kept = open_source(str(first_folder.path))
    later = train(first, first_folder, step=2).policy

    resumed, _ = setup_of(first_folder.path, tmp_path / "second")
    assert_same(before.load_policy(), start)
    assert_same(resumed.load_policy(), start)
    afresh, _ = setup_of(first_folder.path, tmp_path / "third")
    assert_same(afresh.load_policy(), later)
    digests = [source.digest() for source in (before.source, resumed.source, afresh.source, first.source)]
    assert digests[0] == digests[1] and len(set(digests)) == 3
    with pytest.raises(UserError, match="holds no more"):
        not_kept.read_policy(before.policy)


def test_a_runs_copy_of_its_start_outlives_a_look_at_another_model(tiny_folder, tmp_path):
    for name, step in (("first", 1), ("other", 2)):
        train(*setup_of(tiny_folder, tmp_path / name), step=step)
    second, folder = setup_of(tmp_path / "first", tmp_path / "second")
    inputs.Record.read(folder).write(second.config, folder, {inputs.MODEL: second.source.digest()})
    train(second, folder)
    kept = folder.read_json("source.json")

    other = str(tmp_path / "other")
    open_source(other, Workdir(folder.path, writes=False)).keep()
    with pytest.raises(UserError, match=r"model\.source .* has changed"):
        opening.create(dataclasses.replace(second, source=open_source(other, folder)), folder)
    assert folder.read_json("source.json") == kept
    assert files.names(folder.path / "checkpoints/source/0") == ["1"]

    open_source(other, Workdir(tmp_path / "only read", writes=False)).keep()
    assert not (tmp_path / "only read").exists()


def test_a_run_whose_own_base_has_changed_is_refused(tiny_folder, tmp_path):
    model = shutil.copytree(tiny_folder, tmp_path / "model")
    first, folder = setup_of(model, tmp_path / "first")
    train(first, folder)
    folder.write_json("inputs.json", {"inputs": {"model.source": {"digest": first.source.digest()}}})
    open_source(str(folder.path)).read_tower(first.tower)
    (model / "chat_template.jinja").write_text("Another")
    with pytest.raises(UserError, match="which has changed since"):
        open_source(str(folder.path)).read_tower(first.tower)


@pytest.mark.slow
def test_generate_prompts_a_run_as_it_was_trained_and_takes_two_images(tiny_folder, tmp_path):
    first, folder = setup_of(tiny_folder, tmp_path / "first", instruction="Draw.", system="Look.")
    train(first, folder)
    WIDE.save(tmp_path / "wide.png")
    TALL.save(tmp_path / "tall.png")
    images = (f"--image={tmp_path / name}" for name in ("wide.png", "tall.png"))
    found = command("generate", f"--model={folder.path}", *images, "--question=<image>or<image>", "--max_new_tokens=1")
    messages = [Message("system", ["Look."]), Message("user", [WIDE, "or", TALL, "\nDraw."])]
    assert found["prompt_ids"] == first.processor.chat(messages).ids.tolist()


def test_a_system_prompt_goes_with_the_instruction_that_it_was_trained_beside(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    source = open_source(str(folder))
    untouched = source.digest()
    assert untouched == open_source(str(tiny_folder)).digest()
    (folder / "cegrpo.json").write_text(json.dumps({"instruction": "Draw.", "system": "Be brief."}))
    assert source.digest() != untouched
    assert source.system(None, source.instruction(None, GEOMETRY)) == "Be brief."
    assert source.system(None, "Other.") is source.system("", "Draw.") is None
    assert source.system("Own.", "Draw.") == "Own."


def test_a_folder_is_copied_to_a_bucket_within_it_and_back(store, tmp_path):
    (tmp_path / "a/deep").mkdir(parents=True)
    (tmp_path / "a/deep/file").write_bytes(b"weights")
    places = [files.locate(place) for place in (tmp_path / "a", f"{store.url}/b", f"{store.url}/c", tmp_path / "d")]
    files.write(places[-1] / "stale", b"")
    for source, target in itertools.pairwise(places):
        folders.copy(source, target)
    assert files.names(places[-1]) == ["deep"] and files.read(places[-1] / "deep/file") == b"weights"
