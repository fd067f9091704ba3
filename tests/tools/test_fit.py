"""The programs that `cegrpo fit` lists, against those that a run compiles, and what it says of them."""

import collections
import io
import json
import os
import re
import sys

import jax
import numpy as np
import pytest
from jax.experimental import topologies
from PIL import Image

import cegrpo
from cegrpo.cli import planning
from cegrpo.cli.main import main
from cegrpo.rollout.rollout import Environment, Rollout, numbered
from cegrpo.sampling import programs as sampling
from cegrpo.sampling import reshard
from cegrpo.sampling.memory import bytes_per_chip
from cegrpo.stages.settings import rl_params
from cegrpo.stages.setup import Setup
from cegrpo.stages.update import train_step
from cegrpo.tools.fit import assess, slices
from cegrpo.tools.fit.advice import advice
from cegrpo.tools.fit.programs import SAMPLING, TRAINING, largest, programs
from cegrpo.training import step
from cegrpo.training.chips import GIB
from cegrpo.training.losses import LossConfig
from cegrpo.types import Branch, Group, Problem, Prompt, Tree
from flaxvlm import vision
from flaxvlm.hf import abstract_model, published_model
from stand_ins import config_of, setup_of, target_of

THE_32B = {"model.source": "Qwen/Qwen3-VL-32B-Instruct"}


@pytest.fixture
def fit(monkeypatch, capsys):
    """Runs the command in this process, without libtpu, and gives its status and what it printed."""
    monkeypatch.setitem(sys.modules, "libtpu", None)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    return lambda *flags: (main(["fit", *flags]), "".join(capsys.readouterr()))


@pytest.fixture
def tiny(tiny_folder):
    return "--config=smoke", f"--config.model.source={tiny_folder}", "--topology=v5e-4"


@pytest.mark.parametrize("size", ["2B", "4B", "8B", "32B"])
def test_the_built_in_sizes_are_the_published_ones(size, shared_data):
    known, published = published_model(f"Qwen/Qwen3-VL-{size}-Instruct"), abstract_model(shared_data / "qwen3vl" / size)
    assert jax.tree.flatten(known) == jax.tree.flatten(published)


def test_the_papers_run_has_21_programs():
    kinds = collections.Counter(program.kind for program in programs(setup_of("paper", "v6e-16")))
    assert kinds == {"ViT": 4, "layout": 1, "prefill": 5, "decode": 6, "step": 4, "update": 1}


def test_a_decode_counts_the_weights_the_cache_and_the_state_beside_them():
    """By hand: the 8B has 8,190,735,360 weights in its decoder, and a token has 36 * 2 * 8 * 128 keys and values."""
    setup = setup_of("paper", "v6e-16", {"sampler.pages": 1000})
    *_, decode = [program for program in programs(setup) if program.name == "decode (RL)"]
    weights, token = sum(leaf.size for leaf in jax.tree.leaves(setup.policy)), 36 * 2 * 8 * 128 * 2
    assert sum(leaf.size for leaf in jax.tree.leaves(setup.policy.decoder)) == 8_190_735_360
    assert bytes_per_chip(decode.arguments) == pytest.approx((2 * weights + token * 1000 * 256) / 8, 2e-3)
    assert bytes_per_chip(decode.beside) == pytest.approx(12 * weights / 16 + bytes_per_chip(setup.tower), 1e-3)


def test_online_forks_share_the_prompts_program_and_a_kl_term_counts_its_reference():
    plain, online = (
        programs(setup_of("paper", "v6e-64", changes)) for changes in ({}, {"rl.prefixes": "online", "rl.kl": 0.1})
    )
    (decode,) = [program for program in online if program.kind == "decode" and program.name != "decode (evaluation)"]
    frozen = next(program for program in plain if program.name == "decode (RL)")
    assert bytes_per_chip(decode.beside) - bytes_per_chip(frozen.beside) == pytest.approx(2 * 8.35e9 / 64, 1e-2)
    assert {program.name for program in online if program.kind == "step"} == {"step (SFT)", "step (RL)", "reference"}


def test_a_frozen_base_that_the_sampler_shares_counts_once():
    setup = setup_of("colab", "v5e-1")
    decode = next(program for program in programs(setup) if program.kind == "decode")
    assert bytes_per_chip(setup.policy) > 3 * GIB > GIB > bytes_per_chip(decode.beside)


@pytest.mark.parametrize(
    ("name", "topology", "changes"),
    [("paper", "v6e-16", {}), ("colab", "v5e-1", {}), ("paper", "v6e-64", THE_32B | {"mesh.tensor": 4})],
)
def test_it_fits_with_a_tenth_to_spare(name, topology, changes):
    setup = setup_of(name, topology, changes)
    assert max(program.estimated_bytes for program in programs(setup)) <= 0.9 * setup.memory


def test_too_few_chips_fail_at_once_with_advice(fit):
    status, said = fit("--config=paper", "--topology=v5litepod-4")
    assert status == 1
    assert "Nothing was compiled or lowered" in said and "does not fit" in said and "lora.rank=16" in said


@pytest.mark.parametrize(
    ("name", "topology", "changes", "wanted"),
    [
        ("colab", "v5e-1", {"sampler.pages": 1000}, "set sampler.pages="),
        ("colab", "v5e-1", {"sampler.slots": 2048}, "set sampler.slots=512"),
        pytest.param(
            "paper", "v6e-64", THE_32B | {"mesh.tensor": 4, "sampler.tensor": 2}, "tensor=4", marks=pytest.mark.slow
        ),
        pytest.param("paper", "v6e-8", {}, "use v6e-16", marks=pytest.mark.slow),
    ],
)
def test_each_way_that_it_advises_fits(name, topology, changes, wanted):
    setup = setup_of(name, topology, changes)
    (line,) = advice(setup, target_of(topology), [(p, p.estimated_bytes) for p in largest(programs(setup))])
    assert wanted in line
    kinds = TRAINING if line.startswith("Training") else SAMPLING
    for way in line.partition(": ")[2].split(", or "):
        more = {key: int(value) for key, value in re.findall(r"([\w.]+)=(\d+)", way)}
        changed = setup_of(name, topology if more else way.removeprefix("use "), changes | more)
        assert all(p.estimated_bytes <= changed.memory for p in programs(changed) if p.kind in kinds), way


@pytest.mark.parametrize(("name", "message"), [("v6e-63", "not one of v6e-1, v6e-4"), ("h100", "is no topology")])
def test_an_unknown_topology_is_refused(name, message, capsys):
    assert main(["fit", "--config=paper", f"--topology={name}"]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--tokens_per_pass=4.5", "must be from 1 to 4"),
        ("--tokens_per_pass=nan", "must be from 1 to 4"),
        ("--typical_response=0", "1 or more"),
        ("--workload=absent.jsonl", "absent.jsonl"),
    ],
)
def test_a_bad_flag_gets_one_line(fit, flag, message):
    status, said = fit("--config=colab", "--topology=v5e-1", flag)
    assert status == 1 and message in said and said.count("\n") == 1


def test_a_tensor_axis_that_spans_hosts_is_refused_as_in_a_run():
    with pytest.raises(ValueError, match="must divide the 4 device"):
        target_of("v6e-16").setup(config_of("paper", {"mesh.tensor": 8}))


def test_without_the_compiler_it_says_so_and_labels_its_times(fit, tiny):
    status, said = fit(*tiny)
    assert status == 0
    assert "Nothing was compiled" in said and "`tpu` extra" in said
    assert "Modelled, not measured" in said and "assumed 1.7 token" in said and "RL's 2 steps take" in said


@pytest.mark.slow
def test_with_the_compiler_it_compiles_each_program(fit, tiny, monkeypatch):
    def topology(name, platform, **options):
        assert (name, platform) == ("v5e:2x2", "tpu")
        return topologies.TopologyDescription(jax.devices())

    for module in (slices, planning):
        monkeypatch.setattr(module, "has_compiler", lambda: True)
    monkeypatch.setattr(topologies, "get_topology_desc", topology)
    status, said = fit(*tiny, "--json")
    result = json.loads(said.splitlines()[0])
    assert status == 0 and result["fits"] and result["compiled"]
    assert all(each["compiled"] and each["bytes"] > 0 for each in result["programs"])


def test_a_program_that_the_compiler_refuses_for_its_size_does_not_fit():
    class Refused:
        def lower(self):
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in hbm. Used 17.5G of 15.75G hbm.")

    assert assess._compile(Refused(), setup_of("colab", "v5e-1")) == (False, 17.5 * GIB)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "topology"), [("paper", "v6e-16"), ("colab", "v5e-1")])
def test_every_program_lowers_for_a_tpu_at_full_size(name, topology):
    target = target_of(topology)
    for program in programs(target.setup(config_of(name))):
        text = program.lower_for(target.device).as_text()
        assert ("@tpu_custom_call" in text) == (program.kind not in ("layout", "update")), program.name
        assert ("paged_attention" in text) == (program.kind == "decode"), program.name


@pytest.mark.slow
def test_the_command_stands_in_for_a_pod_and_keeps_its_released_keys(cli, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['libtpu'] = None")
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    result = cli("fit", "--config=colab", "--topology=v5p-16", "--config.rl.steps=36", PYTHONPATH=path)
    assert (result["fits"], result["compiled"], result["advice"]) == (True, False, [])
    assert (result["chips"], result["hosts"], result["capacity_bytes"]) == (8, 2, int(95.74 * GIB))
    assert set(result["real_share"]) == {"sft", "rl"}
    assert all(
        p["lowered"] and p["bytes"] and p["resident_bytes"] and p["estimated_seconds"] for p in result["programs"]
    )
    assert result["step"]["chip_seconds"] == pytest.approx(8 * result["step"]["seconds"])
    assert result["rl"]["chip_hours"] == pytest.approx(result["step"]["chip_seconds"] / 100)


def varied_start(rng):
    file = io.BytesIO()
    Image.new("L", tuple(rng.integers(20, 220, 2)), int(rng.integers(256))).save(file, "PNG")
    problem = Problem("p", file.getvalue() if rng.random() < 0.8 else None, "x" * rng.integers(1, 20), "1")
    return Prompt(problem, tuple(rng.integers(0, 256, rng.integers(0, 40))))


@pytest.mark.slow
def test_thirty_varied_batches_compile_only_the_listed_programs_and_each_once(tiny_folder, monkeypatch):
    jax.clear_caches()  # Another test may have compiled some of them.
    config = cegrpo.load_config("smoke")
    config.model.update(source=str(tiny_folder), max_image_tokens=32)
    config.prompt.update(instruction="", max_tokens=128)
    config.response.max_tokens, config.rl.group_size = 64, 2
    config.train.update(row_lengths=(128, 192), tokens_per_device=128)
    config.sampler.update(slots=4, chunk=16, prefill_tokens=128)
    setup = Setup.here(config)
    processor = setup.processor
    listed = {program.lower().as_text() for program in programs(setup, len(processor.tokenizer.stop_ids))}

    used, compiled = {}, collections.Counter()
    spied = [(vision, "run_tower"), (reshard, "reshard"), (sampling, "prefill"), (sampling, "decode")]
    for module, name in [*spied, (step, "accumulate"), (step, "update")]:

        def spy(*arguments, function=getattr(module, name), name=name):  # noqa: B008
            used[function.lower(*arguments).as_text()] = name
            return function(*arguments)

        monkeypatch.setattr(module, name, spy)

    def count(event, seconds, fun_name="", **_):
        compiled[fun_name] += event.endswith("backend_compile_duration")

    rng, trainer = np.random.default_rng(0), setup.trainer(processor.tokenizer.allowed)
    env = Environment(setup.encoder(), None, setup.sampler_config, setup.dtype)
    state = trainer.start(setup.load_policy())
    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        for number in range(30):
            prompts = numbered(dict(enumerate(varied_start(rng) for _ in range(rng.integers(1, 6)))))
            sampled = Rollout(env, state.policy, rl_params(config), (number,)).local_groups(prompts, 2, score=False)
            groups = [group.completions for _, group in sampled if isinstance(group, Group)]
            trees = [Tree(g[0].trunk, tuple(Branch(c.ids, 1.0, c.logprobs) for c in g)) for g in groups]
            objective = LossConfig(0.7, (0.2, 0.28)) if number % 2 else LossConfig()
            state, _ = train_step(trainer, state, trees, objective, 1e-5 * number, updates=1 + number % 3 // 2)
    finally:
        jax.monitoring.unregister_event_duration_listener(count)

    assert [name for text, name in used.items() if text not in listed] == []
    buckets = collections.Counter(used.values())
    assert min(buckets[name] for name in ("run_tower", "prefill", "accumulate")) > 1
    assert {name: compiled[f"jit({name})"] for name in buckets} == buckets
