"""The memory estimate, against what libtpu 0.0.42 gave for an earlier sampler and loss.

That sampler had four chips to a replica, a tower split over a host's chips, and a dense cache, beside which one
prefilled row could wait. So each case is given as many tokens of pages, and that tower.

The step's two constants were fitted to the first case's step, and the prefill's formula was written with that case's
figure at hand. The other figures check them. They were in view when the formulas' terms were chosen, so are not blind.
"""

import jax
import pytest

from cegrpo.sampling.memory import bytes_per_chip, token_bytes
from cegrpo.tools.fit.programs import largest, programs
from cegrpo.training.chips import GIB
from stand_ins import setup_of

pytestmark = pytest.mark.slow

KINDS = ("ViT", "layout", "prefill", "decode", "step", "update")
PAPER = {"sampler.tensor": 4, "sampler.slots": 16, "sampler.pages": (8 * 16384 + 16 * 8192) // 256}
COLAB = {"sampler.slots": 8, "sampler.pages": (4 * 4096 + 8 * 2048) // 128}
THE_32B = PAPER | {"model.source": "Qwen/Qwen3-VL-32B-Instruct"}


@pytest.mark.parametrize(
    ("name", "topology", "changes", "compiled"),
    [
        ("paper", "v6e-64", PAPER, (5.7, 6.7, 16.9, 15.0, 20.6, 2.7)),
        ("paper", "v5p-64", PAPER, (7.2, 8.4, 18.3, 16.5, 21.5, 4.5)),
        ("paper", "v5p-128", THE_32B, (21.5, 26.9, 40.6, 38.2, 39.3, 8.4)),
        ("colab", "v5e-1", COLAB, (4.2, 4.2, 8.7, 8.0, 7.1, 4.3)),
    ],
)
def test_the_estimate_is_near_the_compilers_figure(name, topology, changes, compiled):
    setup = setup_of(name, topology, changes | {"sampler.draft_tokens": 0})
    found = {program.kind: program for program in largest(programs(setup))}
    tensor = setup.decoding_mesh.shape["tensor"]
    tower = sum(leaf.size for leaf in jax.tree.leaves(setup.tower)) * 2 / tensor - bytes_per_chip(setup.tower)
    waiting = found["prefill"].length * token_bytes(setup.policy.decoder.config, setup.dtype, tensor)
    # The tower then ran without a cache beside it. A prefill's estimate already has room for two rows.
    earlier = {"ViT": -bytes_per_chip(found["decode"].arguments[1]), "decode": waiting}
    estimates = [(found[kind].estimated_bytes + tower + earlier.get(kind, 0)) / GIB for kind in KINDS]
    assert estimates == pytest.approx(compiled, rel=0.08, abs=0.4)
