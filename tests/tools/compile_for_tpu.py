"""Compiles a reduced model for 16 v6e chips on 4 hosts, and prints what came of each kind of program as JSON.

Its arguments are a scratch folder, and `tpu` for libtpu's devices or `cpu` for CPU devices in their place.
"""

import json
import sys
from pathlib import Path

from cegrpo.tools.fit.slices import Slice

folder, platform = sys.argv[1:]
if platform == "cpu":
    sys.modules["libtpu"] = None
v6e_16 = Slice.named("v6e-16")
devices = v6e_16.devices()

import jax  # noqa: E402

import cegrpo  # noqa: E402
from cegrpo.sampling.memory import bytes_per_chip  # noqa: E402
from cegrpo.tools.fit.programs import programs  # noqa: E402
from cegrpo.tools.fit.target import Target  # noqa: E402
from flaxvlm.qwen3vl import published_config  # noqa: E402

model = published_config("Qwen/Qwen3-VL-8B-Instruct")
model["text_config"].update(num_hidden_layers=3, hidden_size=512, intermediate_size=1536, vocab_size=8192)
model["text_config"].update(num_attention_heads=8, num_key_value_heads=4)
model["vision_config"].update(depth=2, hidden_size=144, intermediate_size=256, num_heads=2)
model["vision_config"].update(deepstack_visual_indexes=[0], out_hidden_size=512)
Path(folder, "config.json").write_text(json.dumps(model))

config = cegrpo.load_config("paper")
config.model.update(source=folder, max_image_tokens=64)
config.prompt.max_tokens, config.response.max_tokens, config.sampler.prefill_tokens = 256, 256, 256
config.train.update(row_lengths=(512,), tokens_per_device=512)
config.sampler.update(slots=20, draft_tokens=2, pages=5000)  # A cache too large for the chip's small fast memory.

found = {}
for kind, program in {p.kind: p for p in programs(Target(v6e_16, devices, compiles=True).setup(config))}.items():
    compiled = program.lower().compile()
    memory, outputs = compiled.memory_analysis(), jax.tree.leaves(compiled.out_info)
    found[kind] = {
        "text": compiled.as_text(),
        "aliased": memory.alias_size_in_bytes,
        "temporary": memory.temp_size_in_bytes,
        "arguments": list(map(bytes_per_chip, program.arguments)),
        "outputs": [(array.shape, array.sharding.shard_shape(array.shape)) for array in outputs],
    }
print(json.dumps(found))
