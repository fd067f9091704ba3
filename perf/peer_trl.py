"""TRL's GRPO trainer."""

import dataclasses
import json
import time
from typing import Any

import datasets
import transformers
import trl
from PIL import Image

from perf.cases import TEMPERATURE, Job, half_tied
from perf.peer_transformers import DEVICE, load
from perf.timing import Result


class Processor(transformers.Qwen3VLProcessor):
    """Without the part for videos, which needs torchvision."""

    @classmethod
    def get_attributes(cls) -> list[str]:
        return ["image_processor", "tokenizer"]

    def __init__(self, **parts: Any) -> None:
        transformers.ProcessorMixin.__init__(self, **parts)
        for name, token in {"image": "image_pad", "video": "video_pad", "vision_start": "", "vision_end": ""}.items():
            text = f"<|{token or name}|>"
            setattr(self, f"{name}_token", text)
            setattr(self, f"{name}_token_id", parts["tokenizer"].convert_tokens_to_ids(text))


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds.append(time.perf_counter() - self._start)


def reward(completions: list[Any], id: list[str], **_: Any) -> list[float | None]:
    return [half_tied(turns[0]["content"], problem) for turns, problem in zip(completions, id, strict=True)]


def step(job: Job) -> Result:
    problems = [json.loads(line) for line in job.file("problems.jsonl").read_text().splitlines()]
    short = [problem | {"question": problem["question"][:50]} for problem in problems[-job.case.groups :]]
    _train(dataclasses.replace(job, case=dataclasses.replace(job.case, new=4)), short)
    return _train(job, problems[: job.repeats * job.case.groups])


def _train(job: Job, problems: list[dict[str, str]]) -> Result:
    case, clock, tokenizer = job.case, Clock(), transformers.AutoTokenizer.from_pretrained(job.model)
    rows = [
        {"id": row["id"], "prompt": [{"role": "user", "content": row["question"]}], "image": Image.open(row["image"])}
        for row in problems
    ]
    settings = trl.GRPOConfig(
        output_dir=str(job.file("trl")),
        use_cpu=DEVICE == "cpu",
        bf16=False,
        gradient_checkpointing=case.remat,
        num_generations=case.branches,
        max_completion_length=case.new,
        temperature=TEMPERATURE,
        epsilon_high=0.28,
        per_device_train_batch_size=case.sequences,
        gradient_accumulation_steps=case.responses // case.sequences,
        cache_implementation="static",
        num_train_epochs=1,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    images = transformers.Qwen2VLImageProcessorPil.from_pretrained(job.model)
    trainer = trl.GRPOTrainer(
        load(job.model, case.dtype, job.stored),
        reward_funcs=reward,
        args=settings,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=Processor(image_processor=images, tokenizer=tokenizer, chat_template=tokenizer.chat_template),
        callbacks=[clock],
    )
    trainer.train()
    logs = [row for row in trainer.state.log_history if "num_tokens" in row]
    if any(row["frac_reward_zero_std"] != 0.5 for row in logs):
        raise ValueError(f"Half of each step's groups should tie: {logs}")
    written = round(min(row["completions/mean_length"] for row in logs) * case.responses)
    return {"seconds": clock.seconds, "compile_seconds": 0.0, "tokens": [logs[0]["num_tokens"] - written, written]}
