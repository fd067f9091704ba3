"""What the SFT and RL loops share: the order of data, resuming, logging, validation and checkpoints."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grain
import jax
from ml_collections import ConfigDict
from tqdm.auto import tqdm

from cegrpo.run_folder import RunFolder
from cegrpo.training.checkpoints import Checkpoints, abstract
from cegrpo.training.step import State
from flaxvlm.model import LanguageModel

Metrics = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Plan:
    """The rows and learning rate of each step. Both follow from the step's number, so resuming needs only that."""

    rows: grain.MapDataset
    steps: int
    settings: ConfigDict

    @classmethod
    def of(cls, rows: Sequence[Any], settings: ConfigDict, seed: int) -> "Plan":
        """`settings` is the config's section for the stage."""
        steps = settings.steps
        if steps is None:
            steps = math.ceil(settings.epochs * len(rows) / settings.batch_size)
        return cls(grain.MapDataset.source(rows).shuffle(seed).repeat(), steps, settings)

    def batch(self, step: int) -> list[Any]:
        """Steps count from 1. Each epoch has an order of its own."""
        size = self.settings.batch_size
        return [self.rows[index] for index in range((step - 1) * size, step * size)]

    def learning_rate(self, step: int) -> float:
        warmup = math.ceil(self.settings.warmup * self.steps)
        if step <= warmup:
            return self.settings.learning_rate * step / warmup
        progress = (step - warmup - 1) / (self.steps - warmup)
        decay = (1 + math.cos(math.pi * progress)) / 2 if self.settings.schedule == "cosine" else 1
        return self.settings.learning_rate * decay


class Loop:
    """Iterate over it for the steps that remain, and end each with `record`.

    The best weights are those with the highest validation reward, the later on a tie. With no validation they are the
    last.
    """

    def __init__(
        self, folder: RunFolder, stage: str, plan: Plan, validate: Callable[[LanguageModel], Metrics] | None
    ) -> None:
        self.plan = plan
        self._folder, self._stage, self._validate = folder, stage, validate
        self._seconds: Metrics = {}

    def __enter__(self) -> "Loop":
        with contextlib.ExitStack() as stack:
            self._latest = stack.enter_context(Checkpoints(self._folder.checkpoints(self._stage, "latest")))
            self._best = stack.enter_context(Checkpoints(self._folder.checkpoints(self._stage, "best")))
            self._done, steps = self._latest.step or 0, self.plan.steps
            self._log = stack.enter_context(self._folder.metrics_log(self._stage, after=self._done))
            self._bar = stack.enter_context(tqdm(desc=self._stage, initial=self._done, total=steps, mininterval=1))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def resume(self, state: State) -> State:
        """The latest saved state, or `state` if there is none. Consumes `state`, so that only one is in memory."""
        if not self._done:
            return state
        like = abstract(state)
        for array in jax.tree.leaves(state):
            array.delete()
        return self._latest.restore(like)

    def __iter__(self) -> Iterator[int]:
        return iter(range(self._done + 1, self.plan.steps + 1))

    @contextlib.contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[f"seconds/{phase}"] = time.perf_counter() - start

    def record(self, step: int, state: State, metrics: Metrics) -> None:
        """Logs a step, and validates and saves when it is time. If validation fails, the step is saved first."""
        settings, last = self.plan.settings, step == self.plan.steps
        metrics = metrics | {"learning_rate": self.plan.learning_rate(step)}
        if last or (self._validate and step % settings.validate_every == 0):
            try:
                metrics |= self._keep_if_best(step, state.policy)
            except BaseException:
                if not last:  # The last step must be taken again, or the stage could end with no best weights.
                    self._finish(step, state, metrics, save=True)
                raise
        self._finish(step, state, metrics, save=last or step % settings.save_every == 0)

    def _keep_if_best(self, step: int, policy: LanguageModel) -> Metrics:
        with self.timed("validate"):
            validation = self._validate(policy) if self._validate else {}
        reward, best = validation.get("reward", 0.0), self._best
        if best.step is None or (step > best.step and reward >= best.notes()["reward"]):
            best.save(step, policy, reward=reward)
        return {f"validation/{name}": value for name, value in validation.items()}

    def _finish(self, step: int, state: State, metrics: Metrics, save: bool) -> None:
        """The checkpoint comes last, because it marks the step as done."""
        self._log(step, metrics | self._seconds)
        self._seconds = {}
        self._bar.set_postfix({name: metrics[name] for name in ("loss", "reward") if name in metrics}, refresh=False)
        self._bar.update()
        if save:
            self._best.wait()
            self._latest.save(step, state)
