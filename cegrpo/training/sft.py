"""Supervised fine-tuning on Code-CoT traces."""

import logging
from collections.abc import Sequence

from cegrpo import hosts
from cegrpo.data.problem import Problem
from cegrpo.prompter import Prompter
from cegrpo.training.loop import Loop
from cegrpo.training.step import Objective, State, Trainer
from cegrpo.trees import Branch, Tree, Trunk

log = logging.getLogger(__name__)


def train(loop: Loop, trainer: Trainer, prompter: Prompter, state: State) -> None:
    max_length = max(shape.length for shape in trainer.shapes)
    for step in loop:
        problems = list(loop.plan.share(step).values())
        with loop.timed("prepare"):
            batch, count = trees(prompter, problems, max_length)
        prompter.read_ahead(list(loop.plan.share(step + 1).values()))
        with loop.timed("update"):
            state, metrics = trainer.step(state, batch, Objective(), loop.plan.learning_rate(step))
        loop.record(step, state, metrics | {"skipped": loop.plan.size - count})


def trees(prompter: Prompter, problems: Sequence[Problem], max_length: int) -> tuple[list[Tree], int]:
    """This host's trees, and the number of all hosts'. An example too long is left out, never cut.

    Their weights make the loss the mean over examples of each one's mean over tokens.
    """
    examples = []
    for problem, trunk in zip(problems, prompter.trunks(problems), strict=True):
        if isinstance(trunk, Trunk):
            ids = prompter.processor.tokenizer.encode_response(problem.trace or "")
            if len(trunk) + len(ids) <= max_length:
                examples.append((trunk, ids))
            else:
                log.warning("Problem %s has %d tokens, more than the longest row", problem.id, len(trunk) + len(ids))
    count = sum(hosts.gather(len(examples), "counting the examples"))
    return [Tree(trunk, (Branch(ids, 1 / (len(ids) * count)),)) for trunk, ids in examples], count
