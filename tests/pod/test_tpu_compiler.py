"""What the TPU's own compiler makes of a reduced model. It needs the `tpu` extra, and no hardware."""

import importlib.util
import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs the tpu extra"),
]
SMALLEST_MATRIX = 512 * 512


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    command = [sys.executable, Path(__file__).with_name("compile_for_tpu.py"), tmp_path_factory.mktemp("reduced")]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "Involuntary full rematerialization" not in done.stderr
    return json.loads(done.stdout)


def shapes(program, operation=r"[\w-]+"):
    """The shape on one chip of each array that such an operation gives."""
    results = re.findall(rf"= (\(.*?\)|\S+) (?:{operation})\(", program["text"])
    return {tuple(map(int, dims.split(","))) for result in results for dims in re.findall(r"\w\[([\d,]+)\]", result)}


def test_splash_is_the_attention_of_the_vit_the_prefill_and_the_step(compiled):
    for kind, passes in (("ViT", ["fwd"]), ("prefill", ["fwd"]), ("step", ["fwd", "dq", "dkv"])):
        calls = re.findall(r'"tpu_custom_call".*?op_name="[^"]*splash_mha_([a-z]+)', compiled[kind]["text"], re.S)
        assert set(calls) == set(passes), kind


@pytest.mark.parametrize("kind", ["step", "update"])
def test_training_replicates_no_large_array(compiled, kind):
    large = [(whole, part) for whole, part in compiled[kind]["outputs"] if math.prod(whole) >= SMALLEST_MATRIX]
    assert len(large) > 10
    assert [whole for whole, part in large if math.prod(whole) != 16 * math.prod(part)] == []
    # Within it, one layer's weights are gathered at a time, and no chip has more than its own row.
    inside = shapes(compiled[kind])
    assert {(3, 1536, 32), (3, 32, 1536)} <= inside
    assert not {(3, 1536, 512), (3, 512, 1536), (16, 512, 512), (16, 512, 1536), (16, 512, 8192)} & inside


def test_the_change_of_layout_never_holds_a_whole_weight(compiled):
    inside = shapes(compiled["layout"])
    assert (3, 384, 512) in inside
    assert not {(3, 1536, 512), (3, 512, 1536), (8192, 512)} & inside


def test_decoding_gathers_no_weight(compiled):
    """Every matrix has the model's width, 512, for one of its sides."""
    assert (1, 1536, 512) in shapes(compiled["step"], "all-gather|all-gather-start")  # The pattern does find gathers.
    gathered = shapes(compiled["decode"], "all-gather|all-gather-start|all-to-all|collective-permute-start")
    assert [shape for shape in gathered if 512 in shape] == []


def test_the_cache_is_updated_in_place(compiled):
    decode = compiled["decode"]
    suffixes = decode["arguments"][3]
    assert decode["aliased"] >= suffixes
    assert decode["temporary"] < suffixes / 2
    assert not [shape for shape in shapes(decode, "copy|copy-start") if shape[:2] == (3, 256) and 256 in shape[2:]]
