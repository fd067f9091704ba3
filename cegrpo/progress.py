"""How far a run has come. The first host reads that from the folder and tells the others, so that all act alike."""

import dataclasses
import time
import uuid
from typing import Any

from ml_collections import ConfigDict

from cegrpo import hosts
from cegrpo.data.problem import Skipped
from cegrpo.run_folder import RunFolder
from cegrpo.training.checkpoints import saved_step

PREFIX_FILE, FINISHED_FILE, _PROBE_FILE = "prefixes.json", "finished.json", ".hosts"
PROBE_SECONDS = 60  # A network file system may take that long to show a new file.


@dataclasses.dataclass(frozen=True)
class Progress:
    folder: RunFolder
    config: ConfigDict

    def read_json(self, name: str) -> Any:
        """Empty if there is no such file."""
        return hosts.from_leader(lambda: self.folder.read_json(name, {}), f"reading {name}")

    def prefix_pool(self) -> str | None:
        return hosts.from_leader(lambda: self.folder.read_text(PREFIX_FILE), f"reading {PREFIX_FILE}")

    def begun(self) -> dict[str, int]:
        """The stages that have left something behind, each with the last step that it saved."""
        steps = {s: max(self._saved_step(s, "latest"), self._saved_step(s, "best")) for s in ("sft", "rl")}
        others = {"base": "base" in self.read_json("summary.json"), "harvest": self.prefix_pool() is not None}
        return {stage: int(step) for stage, step in (steps | others).items() if step}

    def skipped_by_sft(self) -> list[Skipped] | None:
        """The rows that SFT left out, once it has begun."""
        if not self._saved_step("sft", "latest"):
            return None
        return [Skipped(**row) for row in self.read_json("skipped/sft.json")]

    def has(self, stage: str) -> bool:
        return self.config[stage].steps != 0

    def pending(self, stage: str) -> bool:
        """Whether a training stage has steps left at its present length."""
        return self.has(stage) and self.read_json(FINISHED_FILE).get(stage) != length(self.config, stage)

    def finish(self, stage: str) -> None:
        """Notes the stage's end. A test of weights that are no longer its best is first taken out of the summary."""
        step = self._saved_step(stage, "best")
        if self.folder.writes:
            summary, tests = self.folder.summary(), (stage, f"{stage}_blank")
            current = {name: entry for name, entry in summary.items() if name not in tests or entry["step"] == step}
            if current != summary:
                self.folder.write_json("summary.json", current)
            finished = self.folder.read_json(FINISHED_FILE, {})
            self.folder.write_json(FINISHED_FILE, finished | {stage: length(self.config, stage)})

    def latest_stage(self) -> str:
        return next((stage for stage in ("rl", "sft") if self._saved_step(stage, "best")), "base")

    def before_rl(self) -> str:
        if self.pending("sft"):
            raise FileNotFoundError(f"SFT has not finished in {self.folder.path}: run `cegrpo sft`, or set sft.steps=0")
        return "sft" if self.has("sft") else "base"

    def best_step(self, stage: str) -> int:
        step = self._saved_step(stage, "best")
        if stage != "base" and not step:
            raise FileNotFoundError(f"{self.folder.path} has no weights from {stage} yet: run `cegrpo {stage}`")
        return step

    def require_shared(self) -> None:
        """Refuses a folder that is not the same one on all hosts. Each would keep a part of every checkpoint."""
        if hosts.count() == 1:
            return
        self.folder.write_text(_PROBE_FILE, word := uuid.uuid4().hex)
        word, deadline = hosts.gather(word, "testing the run's folder")[0], time.monotonic() + PROBE_SECONDS
        while not (seen := self.folder.read_text(_PROBE_FILE) == word) and time.monotonic() < deadline:
            time.sleep(1)
        if not all(hosts.gather(seen, "testing the run's folder")):
            raise ValueError(f"{self.folder.path} is not shared by all hosts: use a gs:// path or a shared mount")

    def _saved_step(self, stage: str, which: str) -> int:
        return hosts.from_leader(lambda: saved_step(self.folder.checkpoints(stage, which)), "looking for checkpoints")


def length(config: ConfigDict, stage: str) -> dict[str, Any]:
    """What bounds a training stage, as finished.json notes it."""
    budget = {"max_tokens": config.rl.max_tokens} if stage == "rl" and config.rl.max_tokens else {}
    return {key: config[stage][key] for key in ("steps", "epochs")} | budget
