"""What `model.source` names: a Hugging Face model, or the best weights of another run.

A run that starts from another keeps a copy of that checkpoint. So it rests on the same weights whether the other
trains on, moves or is deleted. Only the tower, the tokenizer and a LoRA's base still come from the first model.
"""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from cegrpo.config.loading import from_saved
from cegrpo.playground import MODELS
from cegrpo.runtime import digests, files, folders, multihost
from cegrpo.runtime.errors import ConfigError, DataError, UserError
from cegrpo.runtime.workdir import Workdir
from cegrpo.stages import lora_tokens, progress
from cegrpo.tasks.scorer import load_task
from cegrpo.tasks.task import Task
from cegrpo.training.checkpoints import Checkpoints, saved_step
from flaxvlm import hf, lora
from flaxvlm.model import LanguageModel
from flaxvlm.params import abstract_sharded, merge, select, trainable

INSTRUCTION_FILE = "cegrpo.json"
COPIES = "checkpoints/source"
RECORD_FILE = f"{COPIES}/source.json"
FORMAT = 1
# Beside the weights, the files that decide what a model computes.
_SETTINGS = ("config.json", "*processor_config.json", "generation_config.json", "chat_template.*", INSTRUCTION_FILE)
_TOKENIZER = ("tokenizer*.json", "vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json")
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A stage's best weights.

    Attributes:
        identity: Tells it from any other of the same stage and step.
        lora: The arguments of `lora.adapted`, if it holds only adapters.
    """

    folder: str
    stage: str
    step: int
    identity: str
    lora: dict[str, Any] | None


@dataclasses.dataclass(frozen=True)
class Source:
    """The weights and prompts from which a run starts. All of them are read through this.

    Attributes:
        model: The Hugging Face folder or hub id at the bottom, or the name of a playground's model.
        checkpoints: Of the runs on top of it, oldest first. Only the first may hold all weights.
        settings: The last of those runs' `instruction`, `system` and `max_image_tokens`.
        workdir: The folder of the run that starts from this.
        trained_on: The last run's own source, and the digest that it had then, if the run noted one.
    """

    name: str
    model: str
    checkpoints: tuple[Checkpoint, ...] = ()
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    workdir: Workdir | None = None
    trained_on: "tuple[Source, str] | None" = None

    @property
    def location(self) -> str | Path:
        """Of the tokenizer, the sizes and the tower, for `flaxvlm`."""
        return model_source(self.model)

    def instruction(self, given: str | None, task: Task) -> str:
        """The one that is `given`, or else the task's for this model."""
        return task.instruction_for(self._trained_with()["instruction"]) if given is None else given

    def system(self, given: str | None, instruction: str) -> str | None:
        """The system prompt that is `given`, or else the one that the model was trained with beside `instruction`."""
        if given is not None:
            return given or None
        trained_with = self._trained_with()
        return trained_with.get("system") if trained_with["instruction"] == instruction else None

    def digest(self) -> str:
        """Changes when the weights, the tokenizer or the prompts do, and not when they move."""
        weights = hf.weight_files(self.location)
        others = {file for pattern in (*_SETTINGS, *_TOKENIZER) for file in weights[0].parent.glob(pattern)}
        of_model = digests.of_files([*weights, *others])
        if not self.checkpoints:
            return of_model
        return digests.of_value([of_model, [checkpoint.identity for checkpoint in self.checkpoints], self.settings])

    def read_tower(self, like: Any) -> Any:
        if self.trained_on and (base := self.trained_on[0]).digest() != self.trained_on[1]:
            raise UserError(f"{self.name} was trained on {base.name}, which has changed since: put back what it was")
        return hf.read_weights(self.location, like, "tower.")

    def read_policy(self, like: LanguageModel) -> LanguageModel:
        """In the dtypes and shardings of `like`, which is abstract. All hosts call this together."""
        kept = _kept(self.name, self.workdir) if self.checkpoints else None
        return self._read_policy(like, (kept or self).checkpoints)

    def keep(self) -> None:
        """Copies the checkpoints into `workdir`, unless it has them. All hosts call this together."""
        if self.checkpoints and self.workdir and not _kept(self.name, self.workdir):
            workdir = self.workdir
            multihost.broadcast(lambda: self._copy_into(workdir), "copying model.source", patient=True)

    def _copy_into(self, workdir: Workdir) -> None:
        if not workdir.writes:
            return
        folders.remove(workdir.path / COPIES)
        for index, checkpoint in enumerate(self.checkpoints):
            step = str(checkpoint.step)
            folders.copy(files.locate(checkpoint.folder) / step, workdir.path / COPIES / str(index) / step)
            _require_present(checkpoint)  # Or it was replaced, and perhaps half deleted, during the copy.
        checkpoints = [dataclasses.asdict(checkpoint) for checkpoint in self.checkpoints]
        record = {"name": self.name, "model": self.model, "checkpoints": checkpoints, "settings": self.settings}
        workdir.write_json(RECORD_FILE, {"format": FORMAT} | record)

    def _read_policy(self, like: LanguageModel, checkpoints: Sequence[Checkpoint]) -> LanguageModel:
        if not checkpoints:
            return hf.read_weights(self.location, like, "language.")
        *earlier, last = checkpoints
        if last.lora is None:
            return _restore(last, like)
        adapted = lora.adapted(hf.abstract_model(self.location).language, **last.lora)
        adapted = abstract_sharded(adapted, jax.tree.leaves(like)[0].sharding.mesh)
        base = self._read_policy(select(lambda param: param.frozen, adapted), earlier)
        return lora.merged_on_devices(merge(_restore(last, trainable(adapted)), base), like)

    def _trained_with(self) -> dict[str, Any]:
        if self.checkpoints:
            return self.settings
        file = hf.model_folder(self.location) / INSTRUCTION_FILE
        note = files.read_json(file, {"instruction": None})
        if not isinstance(note, dict) or "instruction" not in note:
            raise DataError(f"{file} is damaged: it holds no instruction")
        if not all(isinstance(note.get(key), str | None) for key in ("instruction", "system")):
            raise DataError(f"{file} is damaged: its instruction and system prompt must be texts")
        return note


def open_source(name: str, workdir: Workdir | None = None) -> Source:
    """`workdir` is that of the run that starts from it. All hosts call this together, and it reads no weights."""
    if kept := _kept(name, workdir):
        return kept
    if name in MODELS or not (files.in_bucket(name) or "format.json" in files.names(files.locate(name))):
        return Source(name, name)
    run = Workdir(name, writes=False)
    saved = progress.read_json(run, "config.json")
    if not saved or "model_type" in saved:
        raise ConfigError(f"model.source={name} holds no run. A Hugging Face folder must be on a disk or on the hub")
    return dataclasses.replace(_of_run(name, run, from_saved(saved)), workdir=workdir)


def model_source(name: str) -> str | Path:
    """A folder or hub id, or the folder of a playground's model."""
    return MODELS.get(name, name)


def _of_run(name: str, run: Workdir, config: ConfigDict) -> Source:
    stage = progress.latest_stage(run)
    if stage == "base":
        raise ConfigError(f"model.source={name} is a run with no trained weights yet")
    step, folder = progress.best_step(run, stage), run.checkpoints(stage, "best")
    if progress.pending(config, run, stage):
        log.warning("%s has not finished in %s: its best weights so far are those of step %d", stage, name, step)
    below, task = open_source(config.model.source, run), load_task(config.task)
    adapters = None
    if config.lora.rank:
        token_ids = lora_tokens.token_ids(config, task, below.location)
        adapters = {"rank": config.lora.rank, "alpha": config.lora.alpha, "token_ids": token_ids}
    stamp = progress.read_text(run, f"checkpoints/{stage}/best/{step}/_CHECKPOINT_METADATA")  # Its time of writing.
    checkpoint = Checkpoint(str(folder), stage, step, digests.of_value([stage, step, adapters, stamp]), adapters)
    instruction = below.instruction(config.prompt.instruction, task)
    settings = {
        "instruction": instruction,
        "system": below.system(config.prompt.system, instruction),
        "max_image_tokens": config.model.max_image_tokens,
    }
    checkpoints = (*below.checkpoints, checkpoint) if adapters else (checkpoint,)
    noted = progress.read_json(run, "inputs.json").get("inputs", {}).get("model.source", {}).get("digest")
    return Source(name, below.model, checkpoints, settings, trained_on=(below, noted) if noted else None)


def _kept(name: str, workdir: Workdir | None) -> Source | None:
    """The copy of that source in a run's folder, if it has one."""
    if workdir is None or not (record := progress.read_json(workdir, RECORD_FILE)):
        return None
    try:
        files.require_format(record["format"], FORMAT, workdir.path / RECORD_FILE)
        checkpoints = tuple(
            Checkpoint(**saved | {"folder": str(workdir.path / COPIES / str(index))})
            for index, saved in enumerate(record["checkpoints"])
        )
        kept = Source(record["name"], record["model"], checkpoints, record["settings"], workdir)
    except (KeyError, TypeError) as error:
        raise DataError(f"{workdir.path / RECORD_FILE} is damaged: {type(error).__name__}: {error}") from error
    return kept if kept.name == name else None


def _restore(checkpoint: Checkpoint, like: LanguageModel) -> LanguageModel:
    with Checkpoints(checkpoint.folder, read_only=True) as saved:
        _require_present(checkpoint)
        return saved.restore(like)


def _require_present(checkpoint: Checkpoint) -> None:
    if saved_step(checkpoint.folder) != checkpoint.step:
        raise UserError(
            f"model.source was {checkpoint.stage} at step {checkpoint.step}, which {checkpoint.folder} holds no more. "
            "If that run is still training, try again"
        )
