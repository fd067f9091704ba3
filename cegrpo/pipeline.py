"""A run: its stages in order, each of which resumes, and does nothing if it is done."""

import contextlib
import dataclasses
import functools
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

import flaxvlm
from cegrpo import splits
from cegrpo.config.checks import check, check_resume, reward_weights
from cegrpo.config.loading import from_dict, with_absolute_paths
from cegrpo.credit import prefixes
from cegrpo.data.problem import DataError, Problem, Skipped
from cegrpo.evaluation.evaluate import Outcome, blanked, evaluate, summarize
from cegrpo.generation import compute_dtype, model_source
from cegrpo.prompter import INSTRUCTION_FILE, Prompter, instruction_of
from cegrpo.responder import Responder
from cegrpo.reward import custom
from cegrpo.reward.sandbox import Sandbox
from cegrpo.reward.score import Scorer
from cegrpo.rollouts import Rollouts
from cegrpo.run_folder import RunFolder
from cegrpo.sampling.sampler import Capacity
from cegrpo.training import checkpoints, harvest, rl, sft
from cegrpo.training.checkpoints import Checkpoints
from cegrpo.training.loop import Loop, Plan
from cegrpo.training.step import AdamW, State, Trainer, batch_shapes
from flaxvlm.model import LanguageModel, Model
from flaxvlm.sharding import make_mesh

PREFIX_FILE, FINISHED_FILE = "prefixes.json", "finished.json"
log = logging.getLogger(__name__)


class Run(contextlib.ExitStack):
    """A config at work in a folder. Use it in a `with` block, which ends its sandbox."""

    def __init__(self, config: ConfigDict, workdir: Path) -> None:
        super().__init__()
        check(config)
        config = with_absolute_paths(config)
        self.config, self.folder = config, RunFolder(workdir)
        if saved := self.folder.read_json("config.json"):
            check_resume(from_dict(saved), config, self._begun())
        self._reward = custom.load(config.reward.function)
        self._mesh, self._dtype = make_mesh(**config.mesh), compute_dtype(config.model.dtype)
        self._source = model_source(config.model.source)
        self._processor = flaxvlm.load_processor(self._source, config.model.max_image_tokens)
        self._splits: dict[str, splits.Split] = {}
        if self._dtype == "float32" and jax.default_backend() != "cpu":
            self.enter_context(jax.default_matmul_precision("highest"))  # By default they round a matmul's inputs.
        log.info(
            "%d x %s in %s, mesh %s", self._mesh.size, jax.devices()[0].device_kind, self._dtype, dict(self._mesh.shape)
        )

    def all(self) -> None:
        self._prepare("test", "validation", *filter(self._pending, ("sft", "rl")))
        self.evaluate("base")
        if self._has("sft"):
            self.sft()
            self.evaluate("sft")
        if self._has("rl"):
            if self.config.rl.prefix_share:
                self.harvest()
            self.rl()
            self.evaluate("rl")

    def sft(self) -> None:
        if not self._pending("sft"):
            return
        self._prepare("sft", "validation")
        with self._training("sft", self._problems("sft"), "base") as (loop, state):
            sft.train(loop, self._trainer, self._prompter, state)

    def harvest(self) -> None:
        if (self.folder.path / PREFIX_FILE).exists():
            return
        start = self._before_rl()
        self._prepare("rl")
        pool, account = harvest.harvest(self.config, self._rollouts, self._policy(start), self._problems("rl"))
        if not pool:
            raise DataError(f"The harvest gave no prefix, having dropped {account['dropped']}: train SFT for longer")
        self.folder.add_to_summary("harvest", account)
        self.folder.write_text(PREFIX_FILE, prefixes.dumps(pool))
        log.info("harvest: %d prefixes from %d responses", len(pool), account["responses"])

    def rl(self) -> None:
        if not self._pending("rl"):
            return
        settings, start, pool_file = self.config.rl, self._before_rl(), self.folder.path / PREFIX_FILE
        if settings.prefix_share and not pool_file.exists():
            raise FileNotFoundError(
                f"{self.folder.path} has no prefixes: run `cegrpo harvest`, or set rl.prefix_share=0"
            )
        self._prepare("rl", "validation")
        pool = prefixes.loads(pool_file.read_text(encoding="utf-8")) if settings.prefix_share else []
        starts = prefixes.mix(self._problems("rl"), pool, settings.prefix_share, settings.max_prefix_repeats)
        with self._training("rl", starts, start) as (loop, state):
            rl.train(self.config, self.folder, loop, self._trainer, self._rollouts, state)

    def evaluate(self, stage: str | None = None) -> dict[str, Any]:
        """Tests a stage's best weights, by default the latest stage's."""
        stage = stage or self._latest_stage()
        step = self._best_step(stage)
        names = [stage, "rl_blank"] if stage == "rl" and self.config.eval.blank_control else [stage]
        for name in names:
            if self.folder.summary().get(name, {}).get("step") == step:
                continue
            self._prepare("test")
            test = self._splits["test"]
            outcomes = self._outcomes(
                self._policy(stage), test.problems if name == stage else map(blanked, test.problems)
            )
            outcomes += [Outcome(row.id, None, self.config.reward.invalid) for row in test.skipped]
            self.folder.write_text(f"eval/{name}.jsonl", "".join(json.dumps(vars(row)) + "\n" for row in outcomes))
            result = summarize(outcomes) | {"step": step}
            self.folder.add_to_summary(name, result)
            log.info("%s: accuracy %.3f, valid %.3f", name, result["accuracy"], result["valid"])
        return self.folder.summary()[stage]

    def responder(self, stage: str | None = None, instruction: str | None = None) -> Responder:
        """What answers problems with a stage's best weights, by default the latest stage's with its instruction."""
        stage = stage or self._latest_stage()
        self._prepare()
        prompter = self._prompter if instruction is None else self._prompter.with_instruction(instruction)
        rollouts = dataclasses.replace(self._rollouts, prompter=prompter)
        return Responder(rollouts, self._policy(stage), stage, self._best_step(stage))

    def export(self, destination: Path, stage: str | None = None) -> None:
        """Writes a stage's best weights, in the dtype in which they were run, as a Hugging Face folder."""
        model = Model(self._model.tower, self._policy(stage or self._latest_stage()))
        flaxvlm.export(model, self._processor, destination, self._dtype)
        note = json.dumps({"format": 1, "instruction": self._prompter.instruction}, indent=2)
        (destination / INSTRUCTION_FILE).write_text(note + "\n", encoding="utf-8")

    def _prepare(self, *names: str) -> None:
        """Reads and tries the named splits, and only then writes to the folder, so that bad input leaves no trace."""
        new = [name for name in names if name not in self._splits and (self.config.data[name] or name == "rl")]
        for name in new:
            self._splits[name] = splits.load(self.config.data, name, self._scorer)
            first = self._problems(name)[:16]
            trunks = self._prompter.trunks(first)
            if isinstance(trunks[0], Skipped) and all(isinstance(trunk, Skipped) for trunk in trunks):
                raise DataError(f"None of the first problems of data.{name} can be used: {trunks[0].reason}")
            if name == "sft" and not sft.trees(self._prompter, first, max(self.config.train.row_lengths)):
                raise DataError("None of the first traces of data.sft fits the longest of train.row_lengths")
        self.folder.create(self.config.to_dict())
        for name in new:
            if skipped := self._splits[name].skipped:
                self.folder.write_json(f"skipped/{name}.json", [dataclasses.asdict(row) for row in skipped])

    @contextlib.contextmanager
    def _training(self, stage: str, rows: Sequence[Any], start: str) -> Iterator[tuple[Loop, State]]:
        def validate(policy: LanguageModel) -> dict[str, Any]:
            return summarize(self._outcomes(policy, self._problems("validation")))

        plan = Plan.of(rows, self.config[stage], self.config.seed)
        with Loop(self.folder, stage, plan, validate if self.config.data.validation else None) as loop:
            yield loop, loop.resume(self._trainer.start(self._policy(start)))
        self.folder.write_json(FINISHED_FILE, self.folder.read_json(FINISHED_FILE, {}) | {stage: self._length(stage)})

    def _outcomes(self, policy: LanguageModel, problems: Iterable[Problem]) -> list[Outcome]:
        return evaluate(self._rollouts, policy, list(problems), self.config.response.max_tokens)

    def _problems(self, name: str) -> list[Problem]:
        return self._splits[name].problems

    def _has(self, stage: str) -> bool:
        return self.config[stage].steps != 0

    def _saved_step(self, stage: str, which: str) -> int:
        return checkpoints.saved_step(self.folder.checkpoints(stage, which))

    def _begun(self) -> dict[str, int]:
        """The stages that have left something behind, each with the last step that it saved."""
        steps = {s: max(self._saved_step(s, "latest"), self._saved_step(s, "best")) for s in ("sft", "rl")}
        others = {"base": "base" in self.folder.summary(), "harvest": (self.folder.path / PREFIX_FILE).exists()}
        return {stage: int(step) for stage, step in (steps | others).items() if step}

    def _length(self, stage: str) -> dict[str, Any]:
        return {key: self.config[stage][key] for key in ("steps", "epochs")}

    def _pending(self, stage: str) -> bool:
        """Whether a training stage has steps left at its present length."""
        return self._has(stage) and self.folder.read_json(FINISHED_FILE, {}).get(stage) != self._length(stage)

    def _latest_stage(self) -> str:
        return next((stage for stage in ("rl", "sft") if self._saved_step(stage, "best")), "base")

    def _before_rl(self) -> str:
        if self._pending("sft"):
            raise FileNotFoundError(f"SFT has not finished in {self.folder.path}: run `cegrpo sft`, or set sft.steps=0")
        return "sft" if self._has("sft") else "base"

    def _best_step(self, stage: str) -> int:
        step = self._saved_step(stage, "best")
        if stage != "base" and not step:
            raise FileNotFoundError(f"{self.folder.path} has no weights from {stage} yet: run `cegrpo {stage}`")
        return step

    def _policy(self, stage: str) -> LanguageModel:
        """A fresh copy of a stage's best weights."""
        if not self._best_step(stage):
            return flaxvlm.load(self._source, self._mesh).language
        with Checkpoints(self.folder.checkpoints(stage, "best"), read_only=True) as best:
            return best.restore(self._model.language)

    @functools.cached_property
    def _model(self) -> Model:
        """The frozen tower, and the shape of the rest."""
        model = flaxvlm.load(self._source, self._mesh)
        return Model(model.tower, checkpoints.abstract(model.language))

    @functools.cached_property
    def _prompter(self) -> Prompter:
        prompt = self.config.prompt
        instruction = instruction_of(self._processor.folder) if prompt.instruction is None else prompt.instruction
        limits = (prompt.max_tokens, self.config.model.max_image_tokens)
        return Prompter(self._processor, self._model.tower, self._mesh, self._dtype, instruction, *limits)

    @functools.cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self.enter_context(Sandbox(**self.config.sandbox)), reward_weights(self.config))

    @functools.cached_property
    def _rollouts(self) -> Rollouts:
        return Rollouts(self._prompter, self._scorer, Capacity(**self.config.sampler), self._dtype, self._reward)

    @functools.cached_property
    def _trainer(self) -> Trainer:
        train, allowed = self.config.train, self._processor.tokenizer.allowed
        shapes = batch_shapes(
            self._mesh, train.row_lengths, train.tokens_per_device, self.config.model.max_image_tokens
        )
        return Trainer(self._mesh, shapes, allowed, self._dtype, train.remat, AdamW(**self.config.optimizer))
