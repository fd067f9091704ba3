"""A ratio is given only where both sides did the same work. Nothing here judges a time."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import pytest

from perf import cases, run, tables, timing

ROOT = Path(__file__).parents[2]


def side(*seconds, **changes):
    return {"seconds": seconds, "tokens": [8192, 1024], "check": [-1.0, -2.0]} | changes


def test_the_ratio_is_the_faster_peers_median_over_ours():
    sides = {"ours": side(1, 2, 9), "transformers": side(7, 8, 9), "tunix": side(5, 6, 100)}
    assert tables.ratio(cases.BRANCH, sides) == 3


@pytest.mark.parametrize(
    ("peer", "fault"),
    [
        (side(8, tokens=[8192, 1000]), "[8192, 1000] tokens"),
        (side(8, check=[-1.0, -2.01]), "computed [-1.0, -2.01]"),
        ({"error": "Traceback\nMemoryError\n"}, "failed: MemoryError"),
    ],
)
def test_a_peer_that_did_other_work_gives_no_ratio(peer, fault):
    sides = {"ours": side(1), "transformers": peer}
    assert tables.ratio(cases.UPDATE, sides) is None
    assert fault in next(tables.faults(cases.UPDATE, sides))


@pytest.mark.parametrize(
    ("peers", "vllm_python", "expected"),
    [
        (None, None, (("transformers", "tunix"), 1.5)),
        (None, "python", (("vllm", "transformers", "tunix"), 1.5)),
        (["tunix", "trl"], None, (("tunix",), None)),
        ([], None, ((), None)),
    ],
)
def test_a_target_holds_only_against_all_of_a_cases_own_peers(peers, vllm_python, expected):
    case = run.chosen(cases.BRANCH, argparse.Namespace(peers=peers, vllm_python=vllm_python, tiny=False))
    assert (case.peers, case.target) == expected


def test_a_peer_that_is_far_behind_an_earlier_one_runs_only_once(monkeypatch):
    monkeypatch.setattr(timing, "timed", lambda work: (10.0, work()))
    for to_beat, runs in ((5.0, 1), (9.0, 3), (None, 3)):
        result, _ = timing.measure(cases.Job(cases.PLAIN, "", 3, to_beat=to_beat), int, warm_up=int)
        assert len(result["seconds"]) == runs


def test_shares_are_work_a_second_over_the_machines_limits():
    ours = {"phases": {"decode": {"seconds": 2, "flops": 100, "bytes": 30}, "prefill": {"seconds": 1, "flops": 100}}}
    assert tables.shares(ours, {"flops_per_second": 200, "bytes_per_second": 20}) == {
        "decode": {"seconds": 2, "matmul": 0.25, "bandwidth": 0.75},
        "prefill": {"seconds": 1, "matmul": 0.5},
    }


def test_ragged_lengths_have_their_median_and_a_long_tail():
    lengths = sorted(cases.RAGGED.lengths)
    assert (lengths[31], lengths[32], lengths[-1]) == (32, 33, 359)  # 32 exp(2.4176), rounded up.


@pytest.mark.slow
def test_transformers_computes_what_we_do_from_a_repeated_cache_and_in_the_update():
    pytest.importorskip("torch", reason="the peer needs torch")
    flags = ["--json", "--tiny", "--repeats=1", f"--peer-python={sys.executable}", "--peers=transformers"]
    command = [sys.executable, ROOT / "perf/run.py", *flags, "--only", "branch", "update"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["faults"] == [] and list(report["ratios"]) == ["branch", "update"]
    assert [sides["transformers"]["tokens"] for sides in report["cases"].values()] == [[1024, 64]] * 2
