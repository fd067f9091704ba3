"""Supervised fine-tuning on traces."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from cegrpo.rollout import draft_examples
from cegrpo.rollout.encoder import PromptEncoder
from cegrpo.rollout.rollout import Environment
from cegrpo.runtime import multihost
from cegrpo.runtime.workdir import Workdir
from cegrpo.stages import opening, progress, testing
from cegrpo.stages.loop import Batches, Loop
from cegrpo.stages.setup import Setup
from cegrpo.stages.splits import Split
from cegrpo.stages.update import train_step
from cegrpo.training.losses import LossConfig
from cegrpo.types import Branch, Problem, Tree, Trunk

Example = tuple[Trunk, np.ndarray]  # A prompt, and the ids of its trace.
log = logging.getLogger(__name__)


def run(setup: Setup, workdir: Workdir, env: Environment, data: Mapping[str, Split]) -> None:
    config, problems = setup.config, data["sft"].problems
    if workdir.writes:
        workdir.write_text(draft_examples.FILE, draft_examples.dumps(problems, env.tokenizer))
    env = opening.with_drafts(env, workdir)
    batches, trainer = Batches.of(problems, config.sft, config.seed), setup.trainer(env.tokenizer.allowed)

    with Loop(workdir, "sft", batches, testing.validator(config, env, data)) as loop:
        state = loop.resume(trainer.start(setup.load_policy()))
        for step in loop:
            with loop.timed("prepare"):
                own = examples_of(env.encoder, [*batches.local_batch(step).values()], max(config.train.row_lengths))
                count = sum(multihost.allgather(len(own), "counting the examples"))
            env.encoder.prefetch([*batches.local_batch(step + 1).values()])
            with loop.timed("update"):
                state, metrics = train_step(
                    trainer, state, trees_of(own, count), LossConfig(), batches.learning_rate(step)
                )
            loop.record(step, state, metrics | {"skipped": batches.size - count})
    progress.finish(config, workdir, "sft")


def examples_of(encoder: PromptEncoder, problems: Sequence[Problem], max_length: int) -> list[Example]:
    """An example that is too long is left out, never cut."""
    examples = []
    for problem, trunk in zip(problems, encoder.encode(problems), strict=True):
        if isinstance(trunk, Trunk):
            ids = encoder.processor.tokenizer.encode_response(problem.trace or "")
            if len(trunk) + len(ids) <= max_length:
                examples.append((trunk, ids))
            else:
                log.warning("Problem %s has %d tokens, more than the longest row", problem.id, len(trunk) + len(ids))
    return examples


def trees_of(examples: Sequence[Example], count: int) -> list[Tree]:
    """So that the loss is the mean over all hosts' `count` examples of each one's mean over its tokens."""
    return [Tree(trunk, (Branch(ids, 1 / (len(ids) * count)),)) for trunk, ids in examples]
