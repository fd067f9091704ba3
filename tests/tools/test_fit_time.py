"""The cost model: its counts against the real sampler's and by hand, its prices by hand, and the workloads."""

import json

import jax
import numpy as np
import pytest

from cegrpo.sampling.logits import SamplingParams
from cegrpo.sampling.sampler import Sampler
from cegrpo.sampling.scheduler import Scheduler
from cegrpo.stages.setup import Setup
from cegrpo.tools.fit import counts, timing
from cegrpo.tools.fit.prices import Prices
from cegrpo.tools.fit.programs import blank_trunk
from cegrpo.tools.fit.workload import Lengths, Typical, read_steps, typical_steps
from cegrpo.training.chips import CHIPS
from cegrpo.types import Request
from stand_ins import config_of, setup_of

NO_DRAFTS = {"sampler.draft_tokens": 0}
ROW = {"step": 0, "prompt": 1100, "image_tokens": 300, "prefix": 5, "new": [20, 30], "tied": False}


def modelled(topology, steps, changes=NO_DRAFTS, rate=1.0):
    setup = setup_of("paper", topology, changes)
    return timing.rl_step(setup, Prices(setup, CHIPS["v6e"]), steps, rate)


@pytest.mark.slow
def test_the_papers_step_meets_its_targets(shared_data):
    steps = read_steps(str(shared_data.parent / "workload.jsonl"), config_of("paper"))
    small, large = modelled("v6e-16", steps), modelled("v6e-64", steps)
    assert small["chip_seconds"] <= 850 and large["seconds"] <= 41
    assert max(small["cache_read_ratio"], large["cache_read_ratio"]) <= 1.15


def test_one_group_by_hand():
    """A trunk of 300 tokens takes two pages, and a branch's own page is read from its second pass on."""
    step = modelled("v6e-16", [[Lengths(301, 0, 0, (3, 1))]])
    assert step["passes"] == 3
    assert step["cache_read_ratio"] == (512 + 768 + 768) / (300 + 301 + 302)
    assert step["real_share"] == 304 / (16 * 4096)
    # 32 slots on 8 chips are still bound by reading the layers and the head: 7,568,097,280 weights.
    reading = (3 * 2 * 7_568_097_280 + 2048 * 36 * 2 * 8 * 128 * 2) / 8 / (0.8 * 1.64e12)
    fixed = 36 * 8e-6 + 0.25e-3 + 72 * 8e-6 * (32 / 16) ** 0.5 * 1.5
    assert step["phase_seconds"]["decode"] == pytest.approx(reading + 3 * fixed, 1e-4)
    layers = 7_568_097_280 - 151_936 * 4096
    assert step["phase_seconds"]["update"] == pytest.approx(8 * layers * 4096 / 459e12 + 25 / 90 + 0.011, 1e-2)


def test_drafts_take_fewer_passes_and_each_pays_for_all_its_queries():
    step = modelled("v6e-16", [[Lengths(2, 0, 0, (170,), tied=True)]], {"sampler.draft_tokens": 15}, 1.7)
    assert (step["passes"], step["tokens_per_pass"], step["phase_seconds"]["update"]) == (100, 1.7, 0)
    arithmetic = 2 * 7_568_097_280 * 32 * 16 / 8 / 459e12
    fixed = 36 * 8e-6 + 0.25e-3 + 0.6e-3 + 72 * 8e-6 * (32 / 16) ** 0.5 * 1.5
    assert step["phase_seconds"]["decode"] == pytest.approx(100 * (arithmetic + fixed), 1e-3)
    assert timing.draft_rate(0) == 1


def test_too_few_pages_cost_prefills_and_passes():
    steps = [[Lengths(1000, 0, 0, (8000,) * 4)] * 4]
    ample, short = (modelled("v6e-16", steps, NO_DRAFTS | {"sampler.pages": pages}) for pages in (1000, 100))
    assert short["passes"] > 2 * ample["passes"] == 16000
    assert short["phase_seconds"]["prefill"] > 2 * ample["phase_seconds"]["prefill"]


@pytest.mark.slow
def test_made_up_chunks_are_those_of_the_real_sampler(tiny_folder, monkeypatch):
    changes = {"sampler.slots": 6, "sampler.chunk": 8, "sampler.tensor": 2, "sampler.prefill_tokens": 32}
    changes |= {"model.source": str(tiny_folder), "prompt.max_tokens": 32, "response.max_tokens": 32}
    setup = Setup.here(config_of("smoke", changes | NO_DRAFTS))
    seen, advance = [], Scheduler.advance
    monkeypatch.setattr(Scheduler, "advance", lambda self, chunk: seen.append(chunk) or advance(self, chunk))

    prefixes = [0, 29, 11, 20, 3, 26, 14]
    requests = [Request(blank_trunk(setup, 9 + n), 2, (n,), max_new_tokens=32 - n) for n in prefixes]
    sampler = Sampler(setup.load_policy(), setup.processor.tokenizer, setup.sampler_config, setup.dtype)
    groups = sampler.sample(requests, SamplingParams(32, temperature=1.0))
    real, seen[:] = jax.device_get(list(seen)), []
    step = [Lengths(9, 0, n, tuple(len(c.ids) for c in group)) for n, group in zip(prefixes, groups, strict=True)]
    counts.sampling(setup, counts.dealt(setup, step), 1.0)

    assert any(not chunk.counts[-1].any() for chunk in real[:-1])  # Some ended early, for a refill.
    for ours, theirs in zip(seen, real, strict=True):
        np.testing.assert_array_equal(ours.counts, theirs.counts[theirs.counts.any(1)])
        np.testing.assert_array_equal(ours.live, theirs.live)


def test_typical_lengths_are_seeded_within_the_limit_and_near_the_mean():
    steps = typical_steps(config_of("paper"), Typical(1000, 2000))
    assert steps == typical_steps(config_of("paper"), Typical(1000, 2000))
    lengths = [group.prefix + new for step in steps for group in step for new in group.new]
    assert np.mean(lengths) == pytest.approx(2000, 0.05) and max(lengths) == 8192


def test_a_workload_may_have_a_bom_crlf_and_blank_lines(tmp_path):
    lines = [json.dumps(ROW), "", json.dumps(ROW | {"step": 7, "prompt": 1100.0}), " ", json.dumps(ROW), ""]
    (tmp_path / "w").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    group = Lengths(1100, 300, 5, (20, 30))
    assert read_steps(str(tmp_path / "w"), config_of("paper")) == [[group, group], [group]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"{", "it is not one JSON object"),
        (b"[1]", "it is not one JSON object"),
        (b"\xff", "it is not UTF-8"),
        (b'{"step": 0, "prompt": 9, "prefix": 0, "new": [1]}', "it lacks image_tokens, tied"),
        ({"new": []}, "new must list"),
        ({"new": [3, 0]}, "each of new must be a whole number from 1 up, not 0"),
        ({"prompt": "1100"}, "prompt must be a whole number"),
        ({"prefix": True}, "prefix must be a whole number"),
        ({"tied": "false"}, "tied must be true or false"),
        ({"prompt": 300}, "image_tokens are a part of the prompt"),
        ({"new": [8190]}, "its prefix with a branch has 8195 tokens, over response.max_tokens=8192"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    line = line if isinstance(line, bytes) else json.dumps(ROW | line).encode()
    (tmp_path / "w").write_bytes(json.dumps(ROW).encode() + b"\n\n" + line)
    with pytest.raises(ValueError, match=f"w, line 3: {message}"):
        read_steps(str(tmp_path / "w"), config_of("paper"))


def test_an_empty_workload_is_refused(tmp_path):
    (tmp_path / "w").write_text("\n")
    with pytest.raises(ValueError, match="has no groups"):
        read_steps(str(tmp_path / "w"), config_of("paper"))
