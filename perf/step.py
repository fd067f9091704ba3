"""Whole RL steps of a real run, timed from outside by the calls of its reward function."""

import itertools
import json
import statistics
import time
from typing import Any

import cegrpo
import flaxvlm
from perf import world
from perf.cases import IMAGE_TOKENS, Job, half_tied
from perf.timing import Result, compile_seconds

_calls: list[float] = []


def reward(response: str, problem: Any, score: Any) -> float:
    _calls.append(time.perf_counter())
    return half_tied(response, problem.id)


def step(job: Job) -> Result:
    """From one step's last reward to the next one's is a whole step, logging and all. The first compiles the update."""
    case, steps, workdir = job.case, job.repeats + 2, job.file("run")
    world.write_model(job)
    processor, problems = flaxvlm.load_processor(job.model, IMAGE_TOKENS), []
    # Many more than are used: a run tries its first 16 before it starts, and then has their features at hand.
    for index, (question, image) in enumerate(world.questions(job, processor, max(160, steps * case.groups))):
        assert image is not None
        image.save(path := job.file(f"{index}.bmp"))
        problems.append({"id": str(index), "image": str(path), "question": question, "answer": "0"})
    source = job.file("problems.jsonl")
    source.write_text("".join(json.dumps(problem) + "\n" for problem in problems))

    config = world.config_of(job)
    config.data.update(sft="", rl=str(source), validation="", test=str(source))
    config.sft.steps = 0
    config.rl.update(steps=steps, prefix_share=0.0, save_every=steps)
    config.reward.function = "perf.step:reward"
    config.sandbox.require_isolation = False  # No response has any code.
    cegrpo.Experiment(config, workdir).rl()

    rows = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()][2:]
    if len(_calls) != steps * case.responses or any(row["tied"] != 0.5 or row["updates"] != 1 for row in rows):
        raise ValueError(f"Each step should score {case.responses} responses, tie half and update once: {rows}")
    ends = _calls[case.responses - 1 :: case.responses]
    prompt = len(processor.prompt(question, image).ids)
    return {
        "seconds": [end - start for start, end in itertools.pairwise(ends[1:])],
        "compile_seconds": compile_seconds(),
        "tokens": [prompt * rows[-1]["responses"], min(row["tokens/generated"] for row in rows)],
        "logged": {key: statistics.median(row[key] for row in rows) for key in rows[0] if key.startswith("seconds/")},
    }
