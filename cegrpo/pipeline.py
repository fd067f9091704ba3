"""A run: its stages in order, each of which resumes, and does nothing if it is done."""

import contextlib
import dataclasses
import functools
import json
import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from ml_collections import ConfigDict

import flaxvlm
from cegrpo import draft_examples, exporting, hosts, lease, paths, splits, tasks, tracking
from cegrpo.config.checks import check, check_resume, reward_weights
from cegrpo.config.loading import from_dict, with_absolute_paths
from cegrpo.credit import methods, prefixes
from cegrpo.data.problem import DataError, Problem, Skipped
from cegrpo.evaluation.evaluate import Outcome, blanked, evaluate, summarize
from cegrpo.evaluation.responder import Responder
from cegrpo.generation import model_source
from cegrpo.progress import PREFIX_FILE, Progress
from cegrpo.prompter import Prompter
from cegrpo.reward import custom
from cegrpo.reward.sandbox import Sandbox
from cegrpo.rig import Rig
from cegrpo.rollouts import Rollouts
from cegrpo.run_folder import RunFolder
from cegrpo.sampling.drafts import NgramTable
from cegrpo.training import harvest, rl, sft
from cegrpo.training.checkpoints import Checkpoints
from cegrpo.training.loop import Loop, Plan
from cegrpo.training.starts import Planner
from cegrpo.training.step import State
from flaxvlm.layers import cast, trained
from flaxvlm.model import LanguageModel

T = TypeVar("T")
log = logging.getLogger(__name__)


class Run(contextlib.ExitStack):
    """A config at work in a folder, which it holds for the length of a `with` block. All hosts make the same calls."""

    def __init__(
        self, config: ConfigDict, workdir: str | os.PathLike[str], read_only: bool = False, wait: bool = False
    ) -> None:
        """With `wait`, it waits for a folder that another process holds."""
        super().__init__()
        check(config, with_data=False)
        self.config = config = with_absolute_paths(config)
        self.folder = RunFolder(workdir, writes=hosts.leads() and not read_only)
        self._progress = Progress(self.folder, config)
        self._splits: dict[str, splits.Split] = {}
        self._created = False
        with contextlib.ExitStack() as stack:
            self._lease = _take(self.folder, stack, wait) if self.folder.writes else lease.Lease()
            hosts.gather(None, "taking the run's folder", patient=wait)
            hosts.agree(config.to_dict(), "their configs")
            if saved := self._progress.read_json("config.json"):
                check_resume(from_dict(saved), config, self._progress.begun())
            self._task, self._reward = tasks.load(config.task), custom.load(config.reward.function)
            tracking.require(config.wandb.project if self.folder.writes else "")
            self._processor = flaxvlm.load_processor(model_source(config.model.source), config.model.max_image_tokens)
            self._rig = rig = Rig.here(config, self._processor)
            self.enter_context(stack.pop_all())
        self._trainer = rig.trainer(self._processor.tokenizer.allowed)
        chips = f"{rig.mesh.size} x {rig.mesh.devices.flat[0].device_kind} on {hosts.count()} host(s)"
        log.info("%s in %s, mesh %s, %s attention", chips, rig.dtype, dict(rig.mesh.shape), rig.policy.kernel)

    def __enter__(self) -> "Run":
        self.enter_context(self.precision())
        return self

    def precision(self) -> Any:
        """The context to compute in, for a caller that keeps a run open outside a `with` block."""
        return self._rig.precision()

    def problems(self, name: str) -> Sequence[Problem]:
        self._prepare(name)
        return self._problems(name)

    def all(self) -> None:
        self._prepare("test", "validation", *filter(self._progress.pending, ("sft", "rl")))
        self.until_sft()
        if self._progress.has("rl"):
            if methods.needs_pool(self.config.rl):
                self.harvest()
            self.rl()
            self.evaluate("rl")

    def until_sft(self) -> None:
        self.evaluate("base")
        if self._progress.has("sft"):
            self.sft()
            self.evaluate("sft")

    def sft(self) -> None:
        if not self._progress.pending("sft"):
            return
        self._prepare("sft", "validation")
        plan = Plan.of(self._problems("sft"), self.config.sft, self.config.seed)
        if self.folder.writes:
            order = np.random.default_rng(0).permutation(len(plan.rows)).tolist()
            self.folder.write_text(
                draft_examples.FILE, draft_examples.dumps(plan.rows, self._processor.tokenizer, order)
            )
        vars(self).pop("_rollouts", None)
        with self._training("sft", plan, "base") as (loop, state):
            sft.train(loop, self._trainer, self._prompter, state)

    def harvest(self) -> None:
        if self._progress.prefix_pool() is not None:
            return
        start = self._progress.before_rl()
        self._prepare("rl")
        pool, account = harvest.harvest(self.config, self._rollouts, self._policy(start), self._problems("rl"))
        if not pool:
            raise DataError(f"The harvest gave no prefix, having dropped {account['dropped']}: train SFT for longer")
        self._lease.check()
        self.folder.add_to_summary("harvest", account)
        self.folder.write_text(PREFIX_FILE, prefixes.dumps(pool))
        log.info("harvest: %d prefixes from %d responses", len(pool), account["responses"])

    def rl(self) -> None:
        if not self._progress.pending("rl"):
            return
        settings, start, saved = self.config.rl, self._progress.before_rl(), self._progress.prefix_pool()
        if methods.needs_pool(settings) and saved is None:
            raise FileNotFoundError(
                f"{self.folder.path} has no prefixes: run `cegrpo harvest`, or set rl.prefix_share=0"
            )
        self._prepare("rl", "validation")
        pool = prefixes.loads(saved) if saved and methods.needs_pool(settings) else []
        harvested = self._progress.read_json("summary.json")["harvest"]["tokens"] if pool and settings.max_tokens else 0
        if (budget := (settings.max_tokens or math.inf) - harvested) <= 0:
            raise ValueError(f"The harvest's {harvested} tokens leave nothing of rl.max_tokens: raise it")
        planner = Planner(self.config, self.folder, self._rollouts, self._problems("rl"), pool)
        reference = cast(trained(self._policy(start)), self._rig.dtype) if settings.kl else None
        with self._training("rl", planner.plan, start, budget) as (loop, state):
            rl.train(self.config, self.folder, loop, self._trainer, self._rollouts, state, planner, reference)

    def evaluate(self, stage: str | None = None) -> None:
        """Tests a stage's best weights, by default the latest stage's."""
        stage = stage or self._progress.latest_stage()
        step = self._progress.best_step(stage)
        for name in [stage, "rl_blank"] if stage == "rl" and self.config.eval.blank_control else [stage]:
            if self._progress.read_json("summary.json").get(name, {}).get("step") == step:
                continue
            self._prepare("test")
            test = self._splits["test"]
            graded = [problem for problem in test.problems if not problem.judge_only]
            if not graded:
                raise DataError("Only a judge can grade the problems of data.test: use `cegrpo eval --benchmark`")
            outcomes = self._outcomes(self._policy(stage), graded if name == stage else map(blanked, graded))
            outcomes += [Outcome(row.id, None, self.config.reward.invalid) for row in test.skipped]
            self._lease.check()
            self.folder.write_text(f"eval/{name}.jsonl", "".join(json.dumps(vars(row)) + "\n" for row in outcomes))
            result = summarize(outcomes) | {"judge_only": len(test.problems) - len(graded), "step": step}
            self.folder.add_to_summary(name, result)
            log.info("%s: accuracy %.3f, valid %.3f", name, result["accuracy"], result["valid"])

    def responder(self, stage: str | None = None, instruction: str | None = None) -> Responder:
        """What answers problems with a stage's best weights, by default the latest stage's with its instruction."""
        stage = stage or self._progress.latest_stage()
        step = self._progress.best_step(stage)
        self._prepare()
        prompter = self._prompter if instruction is None else self._prompter.with_instruction(instruction)
        return Responder(dataclasses.replace(self._rollouts, prompter=prompter), self._policy(stage), stage, step)

    def export(self, destination: str | os.PathLike[str], stage: str | None = None) -> None:
        policy = self._policy(stage or self._progress.latest_stage())
        exporting.export(self._rig, self._prompter, policy, paths.locate(destination))

    def from_leader(self, function: Callable[[], T]) -> T:
        """What `function` returns on the first host, however long it takes."""
        return hosts.from_leader(function, "waiting for the first host", patient=True)

    @property
    def chunk_size(self) -> int:
        """A number of responses that keeps all hosts' slots full."""
        return 16 * self._rig.capacity.slots * len(self._rig.decoding_mesh.devices)

    @functools.cached_property
    def scorer(self) -> tasks.AnyScorer:
        return self.enter_context(self._task.scorer(reward_weights(self.config), self.config.sandbox))

    @property
    def open_sandbox(self) -> Sandbox | None:
        """The sandbox, if one has been started."""
        return getattr(vars(self).get("scorer"), "sandbox", None)

    def _prepare(self, *names: str) -> None:
        """Reads and tries the named splits, and only then writes to the folder, so that bad input leaves no trace."""
        new = [name for name in names if name not in self._splits and (self.config.data[name] or name != "validation")]
        for name in new:
            before = self._progress.skipped_by_sft() if name == "sft" else None
            self._splits[name] = splits.load(self.config.data, name, self.scorer, before)
            hosts.agree(len(self._problems(name)), f"the number of usable problems in data.{name}")
            first = list(self._problems(name)[:16])
            trunks = self._prompter.trunks(first)
            if isinstance(trunks[0], Skipped) and all(isinstance(trunk, Skipped) for trunk in trunks):
                raise DataError(f"None of the first problems of data.{name} can be used: {trunks[0].reason}")
            if name == "sft" and not sft.trees(self._prompter, first, max(self.config.train.row_lengths))[0]:
                raise DataError("None of the first traces of data.sft fits the longest of train.row_lengths")
        if not self._created:
            self._progress.require_shared()
            self.folder.create(self.config.to_dict())
            self._created = True
        for name in new:
            if skipped := self._splits[name].skipped:
                self.folder.write_json(f"skipped/{name}.json", [dataclasses.asdict(row) for row in skipped])

    @contextlib.contextmanager
    def _training(self, stage: str, plan: Plan, start: str, budget: float = math.inf) -> Iterator[tuple[Loop, State]]:
        def validate(policy: LanguageModel) -> dict[str, Any]:
            return summarize(self._outcomes(policy, self._problems("validation")))

        validation = validate if self.config.data.validation else None
        with Loop(self.folder, stage, plan, validation, self._lease, budget) as loop:
            yield loop, loop.resume(self._trainer.start(self._policy(start)))
        self._progress.finish(stage)

    def _outcomes(self, policy: LanguageModel, problems: Iterable[Problem]) -> list[Outcome]:
        return evaluate(self._rollouts, policy, list(problems), self.config.response.max_tokens)

    def _problems(self, name: str) -> Sequence[Problem]:
        return self._splits[name].problems

    def _policy(self, stage: str) -> LanguageModel:
        """A fresh copy of a stage's best weights."""
        if not self._progress.best_step(stage):
            return self._rig.load_policy()
        with Checkpoints(self.folder.checkpoints(stage, "best"), read_only=True) as best:
            return self._rig.load_policy(best.restore(trained(self._rig.policy)))

    @functools.cached_property
    def _prompter(self) -> Prompter:
        return self._rig.prompter(self._processor, self._task.instruction)

    @functools.cached_property
    def _rollouts(self) -> Rollouts:
        rig, ngrams = self._rig, NgramTable(self.config.response.max_tokens)
        ngrams.add(draft_examples.responses(self._progress.read_json(draft_examples.FILE)))
        return Rollouts(self._prompter, self.scorer, rig.capacity, rig.dtype, self._reward, self._task, ngrams)


def _take(folder: RunFolder, stack: contextlib.ExitStack, wait: bool) -> lease.Lease:
    waiting = False
    while True:
        try:
            return stack.enter_context(lease.held(folder.path))
        except lease.Taken:
            if not wait:
                raise
        if not waiting:
            log.info("Waiting for another process to finish in %s", folder.path)
        waiting = True
        time.sleep(2)
        hosts.stop_if_asked()
