import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import cegrpo
from cegrpo.cli.main import main
from cegrpo.config import reference
from cegrpo.config.checks import check, check_resume, check_used
from cegrpo.config.keys import defaults
from cegrpo.config.loading import apply_flags, flatten, from_dict, presets, with_absolute_paths
from cegrpo.config.variants import load_variants
from cegrpo.runtime.errors import ConfigError
from cegrpo.stages.loop import Batches
from cegrpo.stages.settings import method_of


def changed(*flags):
    return apply_flags(cegrpo.load_config("smoke"), [f"--config.{flag}" for flag in flags])


@pytest.mark.parametrize("name", presets())
def test_presets_are_valid_and_survive_json(name):
    config = apply_flags(cegrpo.load_config(name), ["--config.data.root=somewhere"])
    check(config)
    assert from_dict(json.loads(json.dumps(config.to_dict()))) == config


def test_the_paper_preset_takes_the_papers_steps():
    config = cegrpo.load_config("paper")
    assert Batches.of(range(2 * 11450), config.rl, 0).steps == 358
    assert Batches.of(range(18302), config.sft, 0).steps == 858


def test_flags_set_values_of_each_type():
    config = changed("rl.steps=7", "rl.top_p=1", "train.row_lengths=(384,512)", "train.remat", "prompt.instruction=")
    assert (config.rl.steps, config.rl.top_p, config.train.row_lengths) == (7, 1.0, (384, 512))
    assert (config.train.remat, config.prompt.instruction) == (True, "")


@pytest.mark.parametrize(("given", "steps"), [("5,6", (5, 6)), ("5", (5,)), ("()", ())])
def test_steps_to_profile_are_one_number_or_several(given, steps):
    assert changed(f"rl.profile_steps={given}").rl.profile_steps == steps


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.rl.stpes=3", "no config key rl.stpes. Did you mean rl.steps"),
        ("--config.rl.steps=many", "rl.steps"),
        ("--config.rl.steps=-1", "rl.steps must be 0 or more"),
        ("--config.rl.temperature=0", "rl.temperature must be above 0"),
        ("--config.sft.learning_rate=nan", "sft.learning_rate must be above 0"),
        ("--config.rl.group_size=1", "rl.group_size must be 2 or more"),
        ("--config.harvest.selector=best", "one of paper, random, entropy, raw_entropy"),
        ("--config.response.max_tokens=4096", "train.row_lengths ends at"),
        ("--config.reward.leak=-1", "reward.leak must be 0 or more"),
        ("--config.reward.floor=2", "must not be above reward.ceiling"),
        ("--config.reward.action=nan", "reward.action must be 0 or more"),
        ("--config.reward.repetition_ngram=0", "reward.repetition_ngram must be above 0"),
        ("--config.reward.repetition_threshold=1", "reward.repetition_threshold must be at least 0 and below 1"),
        ("--config.rl.loss=ppo", "one of clip, gspo, cispo, FILE.py:NAME or MODULE:NAME"),
        ("--config.rl.loss=math:sqrt", "a function of (tokens, settings)"),
        ("--config.rl.fork_samples=3", "rl.fork_samples=3 would do nothing"),
        ("--config.reward.function=nowhere.py:f", "reward.function"),
        ("--config.reward.function=math:sqrt", "a function of (response, problem, score)"),
        ("--config.rl.batch_size=None", "rl.batch_size must be set"),
        ("--workdir=s3://bucket/run", "must be a local path"),
        ("--config.mesh.tensor=3", "does not fit 4 device"),
        ("--config.model.source=./missing", "no model folder"),
        ("--config.data.test=missing.jsonl", "missing.jsonl does not exist"),
        ("--config=paper", "data.root must name"),
        ("--config=quikstart", "neither a Python file nor one of the presets"),
        ("--steps=3", "steps"),
        ("rl.steps=3", "Unexpected argument"),
    ],
)
def test_bad_settings_are_refused_before_any_work(flag, message, tmp_path, capsys):
    assert main(["run", "--config=smoke", f"--workdir={tmp_path / 'run'}", flag]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_folder_of_other_files_is_left_alone(tmp_path, capsys):
    (tmp_path / "config.json").write_text("{}")
    assert main(["run", "--config=smoke", f"--workdir={tmp_path}"]) == 1
    assert "is no run's folder" in capsys.readouterr().err
    assert [file.name for file in tmp_path.iterdir()] == ["config.json"]


def test_a_config_file_builds_on_a_preset_and_takes_an_argument(tmp_path):
    file = tmp_path / "mine.py"
    lines = ["import cegrpo", "def get_config(steps):", " c = cegrpo.load_config('smoke')", " c.rl.steps = int(steps)"]
    file.write_text("\n".join([*lines, " return c"]))
    assert cegrpo.load_config(f"{file}:9") == changed("rl.steps=9")


@pytest.mark.parametrize("body", ["return {'rl': {'stpes': 1}}", "cegrpo.load_config('smoke').rl.stpes = 1"])
def test_a_misspelt_key_in_a_file_is_refused(body, tmp_path):
    (tmp_path / "mine.py").write_text(f"import cegrpo\ndef get_config(): {body}")
    with pytest.raises((ConfigError, AttributeError), match="stpes"):
        cegrpo.load_config(str(tmp_path / "mine.py"))


@pytest.mark.parametrize(
    ("flag", "begun", "allowed"),
    [
        ("rl.learning_rate=1", ["base", "sft", "harvest"], True),
        ("rl.learning_rate=1", ["base", "sft", "harvest", "rl"], False),
        ("rl.temperature=0.1", ["base", "sft", "harvest"], False),
        ("rl.steps=999", ["sft", "rl"], True),
        ("rl.steps=1", ["sft", "rl"], False),
        ("sft.steps=999", ["sft"], True),
        ("sft.steps=999", ["sft", "harvest"], False),
        ("seed=5", ["sft"], False),
        ("seed=5", [], True),
        ("sampler.slots=3", ["sft", "rl"], True),
    ],
)
def test_only_what_no_begun_stage_rests_on_may_change(flag, begun, allowed):
    begun = dict.fromkeys(begun, 2)
    if allowed:
        check_resume(changed(), changed(flag), begun)
    else:
        with pytest.raises(ConfigError, match=flag.partition("=")[0]):
            check_resume(changed(), changed(flag), begun)


def test_a_stage_whose_epochs_set_its_length_can_be_given_steps():
    check_resume(changed("rl.steps=None"), changed("rl.steps=359"), {"rl": 358})
    with pytest.raises(ConfigError, match="steps was None"):
        check_resume(changed("rl.steps=None"), changed("rl.steps=100"), {"rl": 358})


def test_paths_are_stored_so_that_a_run_resumes_from_any_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("d", "sft", "playground", "r.py"):
        Path(name).touch()
    config = with_absolute_paths(changed("data.root=d", "data.test=geometry3k:d", "reward.function=r.py:f"))
    assert (config.data.root, config.data.test) == (f"{tmp_path}/d", f"geometry3k:{tmp_path}/d")
    assert config.reward.function == f"{tmp_path}/r.py:f"
    assert (config.model.source, config.data.sft) == ("playground", "playground:sft")


def test_the_reference_page_is_what_the_keys_give():
    page = (Path(__file__).parents[2] / "docs" / "config.md").read_text("utf-8")
    assert page == reference.rewritten(page), "Run `python -m cegrpo.config.reference docs/config.md`"
    assert all(f"| `{key}` |" in page for key in flatten(defaults()))


@pytest.mark.parametrize(
    ("flags", "ignored"),
    [
        ("rl.method=vineppo rl.advantage=rloo", "rl.advantage"),
        ("rl.method=tree rl.normalizer=batch", "rl.normalizer"),
        ("rl.method=tree rl.divide_by_std=False", "rl.divide_by_std"),
        ("rl.method=gpo rl.prefix_weight=0.5", "rl.prefix_weight"),
        ("rl.prefixes=online rl.prefix_weight=0.5", "rl.prefix_weight"),
        ("rl.method=gpo rl.prefix_share=0.25", "rl.prefix_share"),
        ("rl.method=gpo rl.prefixes=refresh", "rl.prefixes"),
        ("rl.method=grpo_ma rl.resample_rounds=1", "rl.resample_rounds"),
        ("rl.prefix_share=0 harvest.selector=random", "harvest.selector"),
        ("rl.prefixes=online rl.max_prefix_repeats=2", "rl.max_prefix_repeats"),
        ("harvest.selector=entropy harvest.margin=2", "harvest.margin"),
        ("rl.refresh_every=5", "rl.refresh_every"),
        ("rl.advantage=rloo rl.divide_by_std=False", "rl.divide_by_std"),
        ("rl.loss=cispo rl.clip_low=0.1", "rl.clip_low"),
        ("optimizer.function=optax:lion optimizer.b1=0.5", "optimizer.b1"),
    ],
)
def test_a_key_that_nothing_would_read_is_refused_unless_the_run_began_with_it(flags, ignored):
    config = changed(*flags.split())
    with pytest.raises(ConfigError, match=f"^{ignored}=.* would do nothing"):
        check_used(config, method_of(config))
    check_used(config, method_of(config), saved=config)
    without = changed(*flags.split()[:-1])
    check_used(without, method_of(without))


@pytest.mark.parametrize("name", presets())
def test_no_variant_of_a_preset_sets_a_key_that_nothing_reads(name):
    for config in load_variants(name, apply_flags(cegrpo.load_config(name), ["--config.data.root=d"])).values():
        check_used(config, method_of(config))


def test_online_forks_are_never_silently_dropped_for_another_method():
    with pytest.raises(ConfigError, match=r"rl\.prefixes=online needs rl\.method=grpo"):
        check(changed("rl.method=mine.py:method", "rl.prefixes=online"))


def test_python_started_in_a_checkout_finds_that_checkouts_presets(tmp_path):
    """There the source hides an installed wheel."""
    shutil.copytree(Path(cegrpo.__file__).parent, tmp_path / "cegrpo")
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs" / "mine.py").write_text("def get_config(): return {'seed': 7}")
    program = "import cegrpo; print(cegrpo.load_config('mine').seed)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == "7\n"
