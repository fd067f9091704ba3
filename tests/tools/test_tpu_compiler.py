"""What a compiler makes of a reduced model on 16 devices: the TPU's own, which needs the `tpu` extra, and the CPU's.

The model has 3 layers, a width of 512 and 8,192 tokens. It decodes on 4 replicas of 4 devices, each with 20 slots of 3
queries.
"""

import collections
import importlib.util
import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ON_TPU = pytest.param(
    "tpu", marks=pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs the tpu extra")
)
SMALLEST_MATRIX = 512 * 512
GATHERS = "all-gather|all-gather-start|all-to-all|collective-permute|collective-permute-start"
COLLECTIVES = f"{GATHERS}|all-reduce|all-reduce-start|reduce-scatter"


@pytest.fixture(scope="module", params=["cpu", ON_TPU])
def compiled(request, tmp_path_factory):
    script, folder = Path(__file__).with_name("compile_for_tpu.py"), tmp_path_factory.mktemp("reduced")
    done = subprocess.run([sys.executable, script, folder, request.param], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "Involuntary full rematerialization" not in done.stderr
    return json.loads(done.stdout) | {"platform": request.param}


def shapes(program, operation=r"[\w-]+"):
    """The shape on one chip of each array that such an operation gives."""
    results = re.findall(rf"= (\(.*?\)|\S+) (?:{operation})\(", program["text"])
    return {tuple(map(int, dims.split(","))) for result in results for dims in re.findall(r"\w\[([\d,]+)\]", result)}


def test_splash_is_the_attention_of_the_vit_the_prefill_and_the_step(compiled):
    if compiled["platform"] != "tpu":
        pytest.skip("a CPU has no splash")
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
    assert (384, 512) in inside
    assert not {(3, 1536, 512), (3, 512, 1536), (1536, 512), (512, 1536), (8192, 512)} & inside


def test_decoding_gathers_no_weight_and_no_whole_logits(compiled):
    """Every matrix has the model's width for one of its sides."""
    assert any(512 in shape for shape in shapes(compiled["step"], GATHERS))  # The pattern does find gathers.
    assert [shape for shape in shapes(compiled["decode"], GATHERS) if 512 in shape] == []
    assert not {(60, 8192), (20, 3, 8192), (240, 8192), (80, 3, 8192)} & shapes(compiled["decode"])


def test_a_pass_has_two_all_reduces_a_layer_and_replicas_share_only_a_count_and_the_chunk(compiled):
    if compiled["platform"] != "cpu":
        pytest.skip("the TPU's compiler merges and renames collectives")
    lines = [line for line in compiled["decode"]["text"].splitlines() if re.search(rf" ({COLLECTIVES})\(", line)]
    body, condition = ([line for line in lines if f"/while/{part}" in line] for part in ("body", "cond"))
    # One more all-reduce is the embedding's. Logits are traded for whole rows, and the three results are gathered.
    kinds = collections.Counter(re.search(rf" ({COLLECTIVES})\(", line)[1] for line in body)
    assert kinds["all-reduce"] == 2 * 3 + 1 and kinds["all-to-all"] == 1 and kinds.total() <= 2 * 3 + 5
    assert all(80 not in shape and 240 not in shape for shape in shapes({"text": "\n".join(body)}))
    assert len(condition) == 1 and "= s32[] all-reduce" in condition[0]
    after = shapes({"text": "\n".join(set(lines) - {*body, *condition})})
    assert after == {(64, 80, 3), (64, 80), (80,)}


@pytest.mark.parametrize("kind", ["prefill", "decode"])
def test_the_cache_is_updated_in_place(compiled, kind):
    program = compiled[kind]
    pool = program["arguments"][1]
    assert program["aliased"] >= pool
    assert program["temporary"] < pool / 4  # Half of the keys alone.
    assert not [shape for shape in shapes(program, "copy|copy-start") if 5000 in shape]
