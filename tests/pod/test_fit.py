"""The programs that `cegrpo fit` lists, against those that a run compiles."""

import collections
import io
import sys

import jax
import numpy as np
import pytest
from PIL import Image

import cegrpo
import flaxvlm
from cegrpo.cli.main import main
from cegrpo.credit.groups import Start
from cegrpo.data.problem import Problem
from cegrpo.fit import assess, estimates
from cegrpo.fit.programs import bytes_per_chip, programs
from cegrpo.fit.slices import GIB, Chip, Slice
from cegrpo.rig import Rig
from cegrpo.rollouts import Rollouts
from cegrpo.sampling import layout
from cegrpo.sampling import programs as sampling
from cegrpo.training import rl, step
from cegrpo.trees import Branch, Tree
from flaxvlm import encoding
from flaxvlm.pretrained import abstract_model, published_model

TYPICAL = estimates.Typical(1000, 2000)


def rig_of(name, devices=4, **changes):
    config = cegrpo.load_config(name)
    config.model.dtype = "bfloat16"
    config.update_from_flattened_dict(changes)
    return assess.rig_for(config, jax.devices()[:devices])


@pytest.mark.parametrize("size", ["2B", "4B", "8B", "32B"])
def test_the_built_in_sizes_are_the_published_ones(size, shared_data):
    known, published = published_model(f"Qwen/Qwen3-VL-{size}-Instruct"), abstract_model(shared_data / "qwen3vl" / size)
    assert jax.tree.flatten(known) == jax.tree.flatten(published)


def test_the_papers_run_has_at_most_24_programs():
    kinds = collections.Counter(program.kind for program in programs(rig_of("paper")))
    assert kinds == {"ViT": 4, "layout": 1, "prefill": 5, "decode": 4, "step": 4, "update": 1}


def test_a_decode_counts_the_weights_the_caches_and_the_state_beside_them():
    """By hand: the 8B has 8,190,735,360 weights in its decoder, and a token has 36 * 2 * 8 * 128 keys and values."""
    rig = rig_of("paper")
    decode = [program for program in programs(rig) if program.name == "decode (RL)"][-1]
    weights, token = sum(leaf.size for leaf in jax.tree.leaves(rig.policy)), 36 * 2 * 8 * 128 * 2
    assert sum(leaf.size for leaf in jax.tree.leaves(rig.policy.decoder)) == 8_190_735_360
    assert bytes_per_chip(decode.arguments) == pytest.approx((2 * weights + token * (8 * 16384 + 16 * 8192)) / 4, 1e-3)
    tower = bytes_per_chip(rig.tower)
    assert bytes_per_chip(decode.beside) == pytest.approx((12 * weights + token * 16384) / 4 + tower, 1e-3)


@pytest.mark.parametrize(
    ("changes", "tables"),
    [
        ({"rl.batch_size": 4}, [(4, 8192), (4, 16384)]),
        ({"rl.batch_size": 5}, [(8, 8192), (8, 16384)]),
        ({"rl.batch_size": 4, "rl.method": "grpo_ma"}, [(8, 16384)]),
        ({"prompt.max_tokens": 3000, "response.max_tokens": 4096}, [(8, 3072), (8, 4096), (8, 8192)]),
    ],
)
def test_the_table_has_spare_rows_only_if_branches_wait_and_starts_at_the_prompts_limit(changes, tables):
    decodes = [program for program in programs(rig_of("paper", **changes)) if program.name == "decode (RL)"]
    assert [program.arguments[1].keys.shape[1::2] for program in decodes] == tables


def test_online_forks_share_the_prompts_program_and_count_the_kept_cache_and_the_reference():
    plain, online = (programs(rig_of("paper", **changes)) for changes in ({}, {"rl.prefixes": "online", "rl.kl": 0.1}))
    (decode,) = [program for program in online if program.kind == "decode" and program.name != "decode (evaluation)"]
    frozen = [program for program in plain if program.name == "decode (RL)"][-1]
    kept, reference = 65536 * 36 * 2 * 8 * 128 * 2 / 4, bytes_per_chip(decode.arguments[0])
    assert bytes_per_chip(decode.beside) - bytes_per_chip(frozen.beside) == pytest.approx(kept + reference, 1e-3)
    assert {program.name for program in online if program.kind == "step"} == {"step (SFT)", "step (RL)", "reference"}


def test_a_frozen_base_that_the_sampler_shares_counts_once():
    rig = rig_of("colab", devices=1)
    decode = next(program for program in programs(rig) if program.kind == "decode")
    assert bytes_per_chip(rig.policy) > 3 * GIB > 2 * GIB > bytes_per_chip(decode.beside)


def test_the_share_of_real_tokens_is_the_packers():
    shares = estimates.real_shares(rig_of("paper", **{"sft.batch_size": 4, "rl.batch_size": 4}), TYPICAL)
    assert shares["sft"] == 2999 / 4096


def test_too_few_chips_fail_at_once_with_advice():
    result = assess.assess(rig_of("paper"), Slice.named("v5e-4"), TYPICAL)
    assert not result["fits"]
    assert not any(program["compiled"] for program in result["programs"])
    assert "lora.rank" in assess.describe(result)


@pytest.mark.parametrize(("gib", "slots", "fewer"), [(16, 64, 32), (11, 32, 8)])
def test_the_advised_number_of_slots_fits(monkeypatch, gib, slots, fewer):
    monkeypatch.setattr(Slice, "chip", Chip(gib * GIB, 1e14, 1e12, {}))
    monkeypatch.setattr(assess, "_compile", lambda program, *_: (False, bytes_per_chip(program.arguments)))

    def advice(slots):
        return assess.assess(rig_of("colab", 1, **{"sampler.slots": slots}), Slice("v5e", 1), TYPICAL)["advice"]

    (line,) = advice(slots)
    assert f"set sampler.slots={fewer}," in line and advice(fewer) == []


@pytest.mark.parametrize(("name", "message"), [("v6e-63", "not one of v6e-1, v6e-4"), ("h100", "is no topology")])
def test_an_unknown_topology_is_refused(name, message, capsys):
    assert main(["fit", "--config=paper", f"--topology={name}"]) == 1
    assert message in capsys.readouterr().err


def test_without_the_compiler_it_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "libtpu", None)
    assert main(["fit", "--config=paper", "--topology=v5litepod-4"]) == 1
    assert 'pip install ".[tpu]"' in capsys.readouterr().err


def varied_start(rng):
    file = io.BytesIO()
    Image.new("L", tuple(rng.integers(20, 220, 2)), int(rng.integers(256))).save(file, "PNG")
    problem = Problem("p", file.getvalue() if rng.random() < 0.8 else None, "x" * rng.integers(1, 20), "1")
    return Start(problem, tuple(rng.integers(0, 256, rng.integers(0, 40))))


@pytest.mark.slow
def test_thirty_varied_batches_compile_only_the_listed_programs_and_each_once(tiny_folder, monkeypatch):
    config = cegrpo.load_config("smoke")
    config.model.update(source=str(tiny_folder), max_image_tokens=32)
    config.prompt.update(instruction="", max_tokens=128)
    config.response.max_tokens, config.rl.group_size = 64, 2
    config.train.update(row_lengths=(128, 192), tokens_per_device=128)
    config.sampler.update(slots=4, chunk=16, prefill_tokens=128)
    processor = flaxvlm.load_processor(tiny_folder, 32)
    rig = Rig.here(config, processor)
    listed = {program.lower().as_text() for program in programs(rig)}

    used, compiled = {}, collections.Counter()
    spied = [(encoding, "run_tower"), (layout, "move"), (sampling, "prefill"), (sampling, "decode")]
    for module, name in [*spied, (step, "accumulate"), (step, "update")]:

        def spy(*arguments, function=getattr(module, name), name=name):  # noqa: B008
            used[function.lower(*arguments).as_text()] = name
            return function(*arguments)

        monkeypatch.setattr(module, name, spy)

    def count(event, seconds, fun_name="", **_):
        compiled[fun_name] += event.endswith("backend_compile_duration")

    rng, trainer = np.random.default_rng(0), rig.trainer(processor.tokenizer.allowed)
    rollouts = Rollouts(rig.prompter(processor), None, rig.rl_capacity, rig.dtype)
    state = trainer.start(rig.load_policy())
    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        for number in range(30):
            starts = dict(enumerate(varied_start(rng) for _ in range(rng.integers(1, 6))))
            (sampled,) = rollouts.sample_in_parts(state.policy, starts, 2, rl.decoding(config), (number,))
            trees = [Tree(g[0].trunk, tuple(Branch(c.ids, 1.0, c.logprobs) for c in g)) for _, g in sampled.values()]
            objective = step.Objective(0.7, (0.2, 0.28)) if number % 2 else step.Objective()
            state, _ = trainer.step(state, trees, objective, 1e-5 * number, updates=1 + number % 3 // 2)
    finally:
        jax.monitoring.unregister_event_duration_listener(count)

    assert [name for text, name in used.items() if text not in listed] == []
    buckets = collections.Counter(used.values())
    assert min(buckets[name] for name in ("run_tower", "prefill", "accumulate")) > 1
    assert {name: compiled[f"jit({name})"] for name in buckets} == buckets
