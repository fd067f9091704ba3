"""What the SFT and RL loops share: the order of data, resuming, logging, validation and checkpoints."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import grain
import jax
import numpy as np
from ml_collections import ConfigDict
from tqdm.auto import tqdm

from cegrpo.runtime import multihost, tracking
from cegrpo.runtime.errors import UserError
from cegrpo.runtime.workdir import Workdir
from cegrpo.stages import speed
from cegrpo.stages.health import PATIENCE, Health
from cegrpo.training.checkpoints import Checkpoints, abstract
from cegrpo.training.step import TrainState
from flaxvlm.model import LanguageModel
from flaxvlm.params import merge, trainable

Metrics = dict[str, Any]
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Batches:
    """The rows and learning rate of each step. Both follow from the step's number, so resuming needs only that."""

    rows: Sequence[Any]
    order: grain.MapDataset
    seed: int
    size: int
    steps: int
    settings: ConfigDict
    cost: Callable[[int], float]

    @classmethod
    def of(
        cls,
        rows: Sequence[Any],
        settings: ConfigDict,
        seed: int,
        cost: Callable[[int], float] = lambda row: 1,
        size: int | None = None,
    ) -> "Batches":
        """`settings` is the config's section for the stage. `cost` is the work to expect of a row, by its index.

        `size` is the rows in a step, if that is not the batch's size.
        """
        steps, size = settings.steps, size or settings.batch_size
        if steps is None:
            steps = math.ceil(settings.epochs * len(rows) / size)
        return cls(rows, grain.MapDataset.range(len(rows)).shuffle(seed).repeat(), seed, size, steps, settings, cost)

    def local_batch(self, step: int) -> dict[int, Any]:
        """This host's rows, by their places in the batch. Steps count from 1. Each epoch has an order of its own."""
        return self._own([self.order[index] for index in range((step - 1) * self.size, step * self.size)])

    def extra(self, step: int, turn: int, count: int) -> dict[int, Any]:
        """This host's share of `count` more rows for a step. They are drawn at random, and leave the order as it is."""
        rng = np.random.default_rng((self.seed, step, turn))
        return self._own(rng.choice(len(self.rows), count, replace=count > len(self.rows)).tolist())

    def _own(self, batch: Sequence[Any]) -> dict[int, Any]:
        return {place: self.rows[batch[place]] for place in multihost.local_indices([*map(self.cost, batch)])}

    def learning_rate(self, step: int) -> float:
        warmup = math.ceil(self.settings.warmup * self.steps)
        if step <= warmup:
            return self.settings.learning_rate * step / warmup
        progress = (step - warmup - 1) / (self.steps - warmup)
        decay = (1 + math.cos(math.pi * progress)) / 2 if self.settings.schedule == "cosine" else 1
        return self.settings.learning_rate * decay


class _Unsaved(NamedTuple):
    step: int
    state: TrainState
    unvalidated: Metrics | None = None  # The step's metrics, until its validation ends.


class Loop:
    """Iterate over it for the steps that remain, and end each with `record`. If it is stopped, it saves the last.

    The best weights are those with the highest validation reward, the later on a tie. With no validation they are the
    last.

    Attributes:
        budget: The generated tokens that the stage may spend. The step that reaches it is the last.
        basis: Tells apart validations that cannot be compared. Weights that were best on another lose to any.
    """

    def __init__(
        self,
        workdir: Workdir,
        stage: str,
        batches: Batches,
        validate: Callable[[LanguageModel], Metrics] | None,
        budget: float = math.inf,
        basis: str = "",
    ) -> None:
        self.batches, self.budget, self.basis = batches, budget, basis
        self._workdir, self._stage, self._validate = workdir, stage, validate
        self._seconds: Metrics = {}
        self._unsaved: _Unsaved | None = None

    def __enter__(self) -> "Loop":
        with contextlib.ExitStack() as stack:
            self._latest = stack.enter_context(Checkpoints(self._workdir.checkpoints(self._stage, "latest")))
            self._best = stack.enter_context(Checkpoints(self._workdir.checkpoints(self._stage, "best")))
            self._done = done = self._latest.step or 0
            multihost.assert_equal((done, self._best.step), "the checkpoints that they see")
            if done > self.batches.steps:
                raise UserError(
                    f"{self._stage} is at step {done}, but its rows now give only {self.batches.steps}: "
                    f"set {self._stage}.steps above {done}"
                )
            # The metrics of a step that was saved before its validation could end.
            self._pending_validation = self._latest.notes().get("unvalidated") if done else None
            self._logging = stack.enter_context(contextlib.ExitStack())
            self._log = self._logging.enter_context(
                self._workdir.metrics_log(self._stage, done - bool(self._pending_validation))
            )
            earlier = multihost.broadcast(self._logged, "reading the metrics")
            self._spent = sum(row.get("tokens/generated", 0) for row in earlier)
            self._health = Health(self._stage, self.batches.settings.get("patience", PATIENCE), earlier)
            self._track = stack.enter_context(tracking.tracked(self._workdir, self._stage, done))
            self._profile = stack.enter_context(contextlib.ExitStack())
            total = self.batches.steps if self.budget == math.inf else None  # A budget ends it at a step not yet known.
            bar = tqdm(desc=self._stage, initial=done, total=total, mininterval=1, disable=not multihost.is_main())
            self._bar = stack.enter_context(bar)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        with contextlib.ExitStack() as stack:
            stack.push(lambda *_: self._stack.__exit__(kind, error, traceback))
            # Hosts save together, so only if all are here. A lone host also keeps the step whose validation failed.
            failed_alone = multihost.count() == 1 and self._unsaved and self._unsaved.unvalidated
            if self._unsaved and (isinstance(error, multihost.Stopped) or failed_alone):
                self._logging.close()
                self._save()

    def resume(self, state: TrainState) -> TrainState:
        """The latest saved state, or `state` if there is none. Consumes `state`, so that only one is in memory."""
        if not self._done:
            return state
        like = abstract(_to_save(state))
        for array in jax.tree.leaves(trainable(state)):
            array.delete()
        saved = self._latest.restore(like)
        state = TrainState(merge(saved["policy"], state.policy), saved["adam"])
        if self._pending_validation:
            self.record(self._done, state, self._pending_validation)
        return state

    def __iter__(self) -> Iterator[int]:
        for step in range(self._done + 1, self.batches.steps + 1):
            if self._spent >= self.budget:
                return
            if step in self.batches.settings.profile_steps and self._workdir.writes:
                self._profile.enter_context(speed.profiled(self._workdir, self._stage, step))
            yield step
        if self._spent < self.budget < math.inf:
            log.warning("%s ran out of steps with %d tokens of its budget left", self._stage, self.budget - self._spent)

    @contextlib.contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[f"seconds/{phase}"] = time.perf_counter() - start

    def record(self, step: int, state: TrainState, metrics: Metrics) -> None:
        """Logs a step, and validates and saves when it is time. The checkpoint comes last, and marks it as done."""
        self._unsaved = None
        self._profile.close()
        for guard in (self._workdir.lock, self._latest, self._best):
            guard.check()
        self._spent += metrics.get("tokens/generated", 0)
        settings, last = self.batches.settings, step == self.batches.steps or self._spent >= self.budget
        metrics = metrics | {"learning_rate": self.batches.learning_rate(step)} | speed.rates(metrics | self._seconds)
        try:
            self._health.see(step, metrics, last)
        except UserError:
            self._log(step, metrics | self._seconds, flush=True)
            raise
        sound = not self._health.non_finite  # Suspect weights never replace a good checkpoint.
        if sound and (last or (self._validate and step % settings.validate_every == 0)):
            self._unsaved = _Unsaved(step, state, metrics | self._seconds)
            metrics |= self._keep_if_best(step, state.policy)
        save = sound and (last or step % settings.save_every == 0)
        self._log(step, metrics | self._seconds, flush=save)
        self._track(step, metrics | self._seconds)
        self._seconds = {}
        self._unsaved = _Unsaved(step, state) if sound else None
        self._bar.set_postfix({name: metrics[name] for name in ("loss", "reward") if name in metrics}, refresh=False)
        self._bar.update(step > self._done)
        if save:
            self._save()

    def _logged(self) -> list[Metrics]:
        """The stage's rows so far. Those after its checkpoint were dropped as the log was opened."""
        return [row for row in self._workdir.metrics() if row["stage"] == self._stage]

    def _keep_if_best(self, step: int, policy: LanguageModel) -> Metrics:
        with self.timed("validate"):
            validation = self._validate(policy) if self._validate else {}
        reward, best = validation.get("reward", 0.0), self._best
        if best.step is None or (step > best.step and self._beats(reward, best.notes())):
            best.save(step, trainable(policy), reward=reward, basis=self.basis)
        return {f"validation/{name}": value for name, value in validation.items()}

    def _beats(self, reward: float, best: Metrics) -> bool:
        return reward >= best["reward"] or best.get("basis", self.basis) != self.basis

    def _save(self) -> None:
        unsaved, self._unsaved = self._unsaved, None
        if unsaved and unsaved.step > self._done:
            step, state, unvalidated = unsaved
            self._workdir.lock.check()
            self._best.wait()
            self._latest.save(step, _to_save(state), unvalidated=unvalidated)


def _to_save(state: TrainState) -> dict[str, Any]:
    """What trains, under the names that checkpoints have. Any optimizer's state is "adam" there."""
    return {"policy": trainable(state.policy), "adam": state.optimizer}
