"""A ratio is given only where both sides did the same work. Nothing here judges a time."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pytest

from perf import cases, tables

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


def test_shares_are_work_a_second_over_the_machines_limits():
    ours = {"phases": {"decode": {"seconds": 2, "flops": 100, "bytes": 30}, "prefill": {"seconds": 1, "flops": 100}}}
    assert tables.shares(ours, {"flops_per_second": 200, "bytes_per_second": 20}) == {
        "decode": {"seconds": 2, "matmul": 0.25, "bandwidth": 0.75},
        "prefill": {"seconds": 1, "matmul": 0.5},
    }


def test_ragged_lengths_have_their_median_and_a_long_tail():
    lengths = sorted(dataclasses.replace(cases.PLAIN, groups=64, new=32, ragged=True).lengths)
    assert (lengths[31], lengths[32], lengths[-1]) == (32, 33, 359)  # 32 exp(2.4176), rounded up.


@pytest.mark.slow
def test_the_benchmarks_update_gives_the_loss_and_gradient_norm_of_transformers():
    pytest.importorskip("torch", reason="the peer needs torch")
    flags = ["--json", "--tiny", "--only=update", "--repeats=1", f"--peer-python={sys.executable}"]
    done = subprocess.run([sys.executable, ROOT / "perf/run.py", *flags], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["faults"] == [] and list(report["ratios"]) == ["update"]
    assert report["cases"]["update"]["transformers"]["tokens"] == [1024, 64]
