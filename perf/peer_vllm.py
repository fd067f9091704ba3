"""vLLM with prefix caching, on the same decoder. Like Tunix, it reads an image's placeholders as text."""

import os

import numpy as np

from perf.cases import TEMPERATURE, Job
from perf.timing import Result, measure, timed

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    # In one process no core is set aside for the scheduler, and the peak of memory is the engine's.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": str(len(os.sched_getaffinity(0))),  # Unset, it may cut torch down to one thread.
    "VLLM_CPU_KVCACHE_SPACE": "1",  # GiB, which holds every case whole.
}
os.environ.update(ENVIRONMENT | os.environ)

from vllm import LLM, SamplingParams  # noqa: E402


def start(job: Job) -> LLM:
    case = job.case
    return LLM(
        str(job.decoder),
        dtype=case.dtype,
        skip_tokenizer_init=True,
        enable_prefix_caching=True,
        block_size=32,
        max_num_seqs=case.batch,
        max_model_len=case.prompt + max(case.lengths),
        logprobs_mode="processed_logprobs",  # After the temperature, as ours are.
    )


def sample(job: Job) -> Result:
    case, prompts = job.case, np.load(job.file("prompts.npz"))["ids"].tolist()
    starting, engine = timed(lambda: start(job))
    common = {"temperature": TEMPERATURE, "ignore_eos": True, "detokenize": False}

    def run(lengths: list[int] = case.lengths) -> list[int]:
        if not engine.reset_prefix_cache():
            raise RuntimeError("vLLM kept the last run's prompts in its cache")
        settings = [SamplingParams(n=case.branches, max_tokens=length, **common) for length in lengths]
        groups = engine.generate([{"prompt_token_ids": ids} for ids in prompts], settings, use_tqdm=False)
        read = sum(len(group.prompt_token_ids) * len(group.outputs) for group in groups)
        return [read, sum(len(response.token_ids) for group in groups for response in group.outputs)]

    result, tokens = measure(job, run, lambda: run([min(length, 4) for length in case.lengths]))
    if not case.image:
        # A prompt's log-probabilities leave out the temperature, so each of our tokens is a request of its own.
        ours = np.load(job.file("sampled.npy")).tolist()
        contexts = [{"prompt_token_ids": prompts[-1] + ours[:index]} for index in range(len(ours))]
        settings = [SamplingParams(max_tokens=1, logprob_token_ids=[token], **common) for token in ours]
        answers = zip(engine.generate(contexts, settings, use_tqdm=False), ours, strict=True)
        result["check"] = [answer.outputs[0].logprobs[0][token].logprob for answer, token in answers]
    return result | {"tokens": tokens, "compile_seconds": starting}
