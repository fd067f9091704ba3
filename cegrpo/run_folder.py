"""The files of a run. Each is replaced whole or not at all, but for metrics.jsonl, which grows by a line a step."""

import contextlib
import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

FORMAT = 1
_OWN_NAMES = {
    "checkpoints",
    "config",
    "eval",
    "finished",
    "format",
    "metrics",
    "prefixes",
    "results",
    "skipped",
    "summary",
    "tensorboard",
    "trees",
}


class RunFolder:
    def __init__(self, path: Path) -> None:
        if re.match(r"\w{2,}:/", path.as_posix()):
            raise ValueError(f"A run's folder must be a local path, which {path} is not")
        self.path = path.expanduser()
        version = self.read_json("format.json", {}).get("format")
        if version is None and (clash := [file.name for file in self.path.glob("*") if file.stem in _OWN_NAMES]):
            raise ValueError(f"{path} is no run's folder, and a run would overwrite its {clash[0]}: choose a new one")
        if version not in (None, FORMAT):
            raise ValueError(f"{path} has format {version}, and this cegrpo reads {FORMAT}: upgrade it")

    def create(self, config: dict[str, Any]) -> None:
        self.write_json("format.json", {"format": FORMAT})
        self.write_json("config.json", config)

    def read_json(self, name: str, default: Any = None) -> Any:
        file = self.path / name
        try:
            return json.loads(file.read_bytes()) if file.exists() else default
        except ValueError as error:
            raise ValueError(f"{file} is damaged: {error}") from error

    def write_json(self, name: str, content: Any) -> None:
        self.write_text(name, json.dumps(content, indent=2, ensure_ascii=False) + "\n")

    def write_text(self, name: str, text: str) -> None:
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        partial = file.with_name(f".{file.name}.partial")
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        partial.replace(file)

    def checkpoints(self, stage: str, which: str) -> Path:
        return self.path / "checkpoints" / stage / which

    def summary(self) -> dict[str, Any]:
        return self.read_json("summary.json", {})

    def add_to_summary(self, name: str, entry: dict[str, Any]) -> None:
        self.write_json("summary.json", self.summary() | {name: entry})

    def save_trees(self, step: int, trees: list[dict[str, Any]]) -> None:
        if trees:
            self.write_json(f"trees/{step:06}.json", trees)

    def metrics(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl, without a last one that a crash cut short."""
        file = self.path / "metrics.jsonl"
        return [json.loads(line) for line in file.read_bytes().split(b"\n")[:-1]] if file.exists() else []

    @contextlib.contextmanager
    def metrics_log(self, stage: str, after: int) -> Iterator[Callable[[int, dict[str, Any]], None]]:
        """A function that logs a step here and to TensorBoard. The stage's rows past step `after` are dropped first."""
        from tensorboardX import SummaryWriter

        kept = [row for row in self.metrics() if row["stage"] != stage or row["step"] <= after]
        self.write_text("metrics.jsonl", "".join(json.dumps(row) + "\n" for row in kept))
        with (
            (self.path / "metrics.jsonl").open("a", encoding="utf-8", buffering=1) as file,
            SummaryWriter(str(self.path / "tensorboard" / stage), purge_step=after + 1, flush_secs=10) as board,
        ):

            def log(step: int, metrics: dict[str, Any]) -> None:
                finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
                file.write(json.dumps({"stage": stage, "step": step} | dict.fromkeys(metrics) | finite) + "\n")
                for name, value in finite.items():
                    board.add_scalar(name, value, step)

            yield log
