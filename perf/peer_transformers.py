"""transformers: `generate`, continuous batching, and forward and backward."""

import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from perf.cases import IMAGE_SIDE, SPECIAL, TEMPERATURE, Job
from perf.timing import Result, measure

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SAMPLING: dict[str, Any] = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "pad_token_id": 0}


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


def load_decoder(job: Job) -> Any:
    settings = {"dtype": job.case.dtype, "attn_implementation": "sdpa"}
    return transformers.AutoModelForCausalLM.from_pretrained(job.decoder, **settings).to(DEVICE).eval()


class Bench:
    def __init__(self, job: Job) -> None:
        if DEVICE == "cpu" and job.case.model in ("2B", "8B"):
            raise RuntimeError("This interpreter's torch finds no GPU")
        text_only = job.stored and not job.case.image  # The decoder's own class has less to do for each token.
        self.model = load_decoder(job) if text_only else load(job.model, job.case.dtype, job.stored)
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

    @torch.inference_mode()
    def generate(self, groups: Any, branches: int, new: int, **settings: Any) -> Any:
        """The responses to the prompts that `groups` indexes. Each prompt is read once, whatever its branches."""
        inputs, length = self.inputs(groups), self.prompts.shape[1]
        cache: transformers.Cache
        # A static cache is slower on short prompts, and on a GPU it compiles for minutes.
        if DEVICE == "cpu" and length >= 128:
            cache = transformers.StaticCache(self.model.config, max_cache_len=length + new)
        else:
            cache = transformers.DynamicCache(config=self.model.config)
        if branches > 1:
            self._prefill(inputs, branches, cache)
            inputs = {key: inputs[key].repeat_interleave(branches, 0) for key in ("input_ids", "attention_mask")}
        rows = self.model.generate(**inputs, **SAMPLING, **settings, cache=cache, max_new_tokens=new)
        return rows[:, length:].cpu()

    def _prefill(self, inputs: dict[str, Any], branches: int, cache: Any) -> None:
        """Puts a copy of each prompt in `cache` for each branch, but for the last token, which `generate` reads."""
        cut = {key: value[:, :-1] for key, value in inputs.items() if key not in ("pixel_values", "image_grid_thw")}
        body = self.model.model
        for index, layer in enumerate(body(**inputs | cut, use_cache=True).cache.layers):
            cache.update(layer.keys.repeat_interleave(branches, 0), layer.values.repeat_interleave(branches, 0), index)
        if len(self.pixels):  # How far each row's positions are behind its indices.
            body.rope_deltas = body.rope_deltas.repeat_interleave(branches, 0)


def sample(job: Job) -> Result:
    case, bench = job.case, Bench(job)
    size = case.batch // case.branches
    check: list[float] = []

    def run() -> list[int]:
        """Each batch stops at its longest member. Counts the tokens that were asked for."""
        read = written = 0
        for start in range(0, case.groups, size):
            wanted = case.lengths[start : start + size]
            rows = bench.generate(slice(start, start + size), case.branches, max(wanted))
            read += len(rows) * case.prompt
            written += case.branches * sum(min(length, rows.shape[1]) for length in wanted)
        return [read, written]

    def follow_ours() -> None:
        """Scores our last response by making `generate` take it, so that the check covers the repeated cache."""
        ours = np.load(job.file("sampled.npy")).tolist()

        def force(_: Any, logits: Any) -> Any:
            token = ours[len(check)]
            check.append((logits[-1] / TEMPERATURE).log_softmax(-1)[token].item())
            return torch.where(torch.arange(logits.shape[1], device=DEVICE) == token, logits, -torch.inf)

        bench.generate([-1], min(case.branches, 2), len(ours), logits_processor=[force])

    result, tokens = measure(job, run, follow_ours if job.stored else None)
    return result | {"tokens": tokens} | ({"check": check} if job.stored else {})


def continuous(job: Job) -> Result:
    """A waiting prompt takes each slot that comes free. The manager starts before the clock does."""
    case, bench, page = job.case, Bench(job), 32
    requests = list(zip(bench.prompts.tolist(), case.lengths, strict=True))
    sampling = transformers.GenerationConfig(**SAMPLING, eos_token_id=-1, num_return_sequences=case.branches)
    batching = transformers.ContinuousBatchingConfig(
        page_size=page,
        num_blocks=2 * case.responses * math.ceil((case.prompt + max(case.lengths)) / page),
        max_batch_tokens=256,
        max_requests_per_batch=case.batch,
        allow_block_sharing=False,  # No two prompts begin alike, and a run must not find the last one's pages.
    )
    with bench.model.continuous_batching_context_manager(sampling, continuous_batching_config=batching) as manager:

        def run(count: int = case.groups) -> list[int]:
            for ids, length in requests[:count]:
                manager.add_request(ids, max_new_tokens=length)
            outputs = list(itertools.islice(manager, count * case.branches))
            return [sum(len(o.prompt_ids) for o in outputs), sum(len(o.generated_tokens) for o in outputs)]

        result, tokens = measure(job, run, lambda: run(1))
    ours = torch.tensor(np.load(job.file("sampled.npy"))[None], dtype=torch.long, device=DEVICE)
    with torch.inference_mode():
        return result | {"tokens": tokens, "check": bench.logprobs([-1], ours, TEMPERATURE)[0].tolist()}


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
