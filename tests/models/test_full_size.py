"""Parity at the published 2B config, with the real tokenizer and random weights."""

import gc
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import transformers

import parity
from parity import ROWS, TOLERANCE, WIDE, Port, import_torch, reference


def write_full_size_model(source, folder):
    """Random bfloat16 weights as transformers saves them, with the published config and tokenizer."""
    torch = import_torch()
    with torch.device("meta"):
        model = transformers.Qwen3VLForConditionalGeneration(transformers.AutoConfig.from_pretrained(source))
    model = model.to(torch.bfloat16).to_empty(device="cpu")
    model.tie_weights()
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        spread = 0.3 if weight.ndim == 1 else (3 / weight[0].numel()) ** 0.5
        weight.data.uniform_(-spread, spread).add_(weight.ndim == 1 and name.endswith("weight"))
    model.save_pretrained(folder)
    for file in source.iterdir():
        shutil.copyfile(file, folder / file.name)


@pytest.mark.full_size
def test_the_full_2b_model_matches_also_through_the_command_line(shared_data, tmp_path, monkeypatch):
    torch = import_torch()
    monkeypatch.setattr(parity, "LENGTH", 96)
    monkeypatch.setattr(parity, "IMAGE_TOKENS", 80)
    folder, count = tmp_path / "model", 8
    write_full_size_model(shared_data / "qwen3vl" / "2B", folder)
    expected = reference(folder)

    WIDE.save(tmp_path / "wide.png")
    ids, grid = expected.ids[:1, : expected.real[0].sum()], expected.images.image_grid_thw[:1]
    greedy = expected.model.generate(
        input_ids=ids,
        mm_token_type_ids=(ids == expected.model.config.image_token_id).int(),
        pixel_values=expected.images.pixel_values[: grid.prod()],
        image_grid_thw=grid,
        do_sample=False,
        max_new_tokens=count,
        suppress_tokens=[*range(151652, 151657), *range(151669, 151936)],
        output_scores=True,
        return_dict_in_generate=True,
    )
    tokens, logprobs = greedy.sequences[0, -count:].tolist(), torch.cat(greedy.scores).log_softmax(-1).amax(-1).numpy()
    del expected.model, greedy
    gc.collect()

    flags = [f"--model={folder}", f"--image={tmp_path / 'wide.png'}", f"--question={ROWS[0][0]}"]
    command = [sys.executable, "-m", "cegrpo", "generate", *flags, "--plain", f"--max_new_tokens={count}", "--json"]
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "4")
    print(f"tokens {tokens}, log-probability gap {np.abs(result['logprobs'] - logprobs).max():.1e}")
    assert (result["prompt_ids"], result["token_ids"]) == (ids[0].tolist(), tokens)
    np.testing.assert_allclose(result["logprobs"], logprobs, atol=1e-4)
    assert Port.load(folder).error(expected) < TOLERANCE
