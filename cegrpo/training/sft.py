"""Supervised fine-tuning on Code-CoT traces."""

import logging
from collections.abc import Sequence

from cegrpo.data.problem import Problem
from cegrpo.prompter import Prompter
from cegrpo.training.loop import Loop
from cegrpo.training.step import Objective, State, Trainer
from cegrpo.trees import Branch, Tree, Trunk

log = logging.getLogger(__name__)


def train(loop: Loop, trainer: Trainer, prompter: Prompter, state: State) -> None:
    max_length = max(shape.length for shape in trainer.shapes)
    for step in loop:
        problems = loop.plan.batch(step)
        with loop.timed("prepare"):
            batch = trees(prompter, problems, max_length)
        with loop.timed("update"):
            state, metrics = trainer.step(state, batch, Objective(), loop.plan.learning_rate(step))
        loop.record(step, state, metrics | {"skipped": len(problems) - len(batch)})


def trees(prompter: Prompter, problems: Sequence[Problem], max_length: int) -> list[Tree]:
    """Weights for the mean over examples of each one's mean over tokens. An example too long is left out, never cut."""
    examples = []
    for problem, trunk in zip(problems, prompter.trunks(problems), strict=True):
        if isinstance(trunk, Trunk):
            ids = prompter.processor.tokenizer.encode_response(problem.trace or "")
            if len(trunk) + len(ids) <= max_length:
                examples.append((trunk, ids))
            else:
                log.warning("Problem %s has %d tokens, more than the longest row", problem.id, len(trunk) + len(ids))
    return [Tree(trunk, (Branch(ids, 1 / (len(ids) * len(examples))),)) for trunk, ids in examples]
