"""transformers: `generate`, and forward and backward."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from perf.cases import IMAGE_SIDE, SPECIAL, TEMPERATURE, Job
from perf.timing import Result, measure

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@functools.cache
def load(folder: Path, dtype: str, stored: bool) -> Any:
    """With the part frozen that we freeze: all of the ViT but its mergers."""
    kind, settings = transformers.AutoModelForImageTextToText, {"dtype": dtype, "attn_implementation": "sdpa"}
    if stored:
        model = kind.from_pretrained(folder, **settings).to(DEVICE)
    else:
        with torch.device(DEVICE):
            config = transformers.AutoConfig.from_pretrained(folder)
            model = kind.from_config(config, **settings | {"dtype": getattr(torch, dtype)})
    for name, weight in model.model.visual.named_parameters():
        weight.requires_grad_("merger" in name)
    model.generation_config.eos_token_id = None
    return model.eval()


class Bench:
    def __init__(self, job: Job) -> None:
        self.model = load(job.model, job.case.dtype, job.stored)
        arrays = np.load(job.file("prompts.npz"))
        self.prompts = torch.tensor(arrays["ids"], dtype=torch.long, device=DEVICE)
        self.pixels = torch.tensor(arrays["pixels"], device=DEVICE)

    def inputs(self, groups: Any, responses: Any = None) -> dict[str, Any]:
        """The prompts that `groups` indexes, each followed by its row of `responses`."""
        ids = self.prompts[groups] if responses is None else torch.cat([self.prompts[groups], responses], 1)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if len(self.pixels):
            side = IMAGE_SIDE // self.model.config.vision_config.patch_size
            inputs["pixel_values"] = self.pixels[groups].flatten(0, 1)
            inputs["image_grid_thw"] = torch.tensor([[1, side, side]] * len(ids), device=DEVICE)
            inputs["mm_token_type_ids"] = (ids == SPECIAL.index("image_pad")).int()
        return inputs

    def logprobs(self, groups: Any, responses: Any, temperature: float = 1.0) -> Any:
        inputs = self.inputs(groups, responses[:, :-1])
        logits = self.model(**inputs, logits_to_keep=responses.shape[1], use_cache=False).logits.float()
        return (logits / temperature).log_softmax(-1).gather(-1, responses[..., None])[..., 0]


def sample(job: Job) -> Result:
    case, bench = job.case, Bench(job)
    size = case.batch // case.branches
    settings: dict[str, Any] = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "pad_token_id": 0}
    if DEVICE == "cpu" and case.prompt >= 512:  # On short prompts it is slower, and on a GPU it compiles for minutes.
        settings["cache_implementation"] = "static"

    @torch.inference_mode()
    def run(lengths: list[int] = case.lengths) -> list[int]:
        """Each batch stops at its longest member. Counts the tokens that were asked for."""
        read = written = 0
        for start in range(0, len(lengths), size):
            wanted, inputs = lengths[start : start + size], bench.inputs(slice(start, start + size))
            rows = bench.model.generate(
                **inputs, **settings, num_return_sequences=case.branches, max_new_tokens=max(wanted)
            ).cpu()
            read += len(rows) * bench.prompts.shape[1]
            written += case.branches * sum(min(length, rows.shape[1] - case.prompt) for length in wanted)
        return [read, written]

    # Only a GPU tunes its kernels for each new shape.
    result, tokens = measure(job, run, None if DEVICE == "cuda" else lambda: run([4]))
    if job.stored:
        ours = torch.tensor(np.load(job.file("sampled.npy"))[None], dtype=torch.long, device=DEVICE)
        with torch.inference_mode():
            result["check"] = bench.logprobs([-1], ours, TEMPERATURE)[0].tolist()
    return result | {"tokens": tokens}


def update(job: Job) -> Result:
    case, bench, arrays = job.case, Bench(job), np.load(job.file("responses.npz"))
    responses = torch.tensor(arrays["ids"], dtype=torch.long, device=DEVICE).flatten(0, 1)
    weights = torch.tensor(arrays["weights"], device=DEVICE).flatten()
    model = bench.model.train()
    if case.remat:
        model.model.language_model.gradient_checkpointing_enable({"use_reentrant": False})

    def run(count: int = case.responses) -> list[float]:
        model.zero_grad()
        total = torch.zeros((), device=DEVICE)
        for rows in torch.arange(count, device=DEVICE).split(case.sequences):
            loss = -(weights[rows, None] * bench.logprobs(rows // case.branches, responses[rows])).sum()
            loss.backward()
            total += loss.detach()
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters() if weight.grad is not None])
        return [total.item(), norm.item()]

    result, check = measure(job, run, lambda: run(case.sequences))
    tokens = [case.branches * bench.prompts.numel(), responses.numel()]
    return result | {"tokens": tokens} | ({"check": check} if job.stored else {})
