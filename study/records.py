"""Each run's figures, as a row of a CSV file."""

import csv
import dataclasses
from pathlib import Path

FILE = Path(__file__).with_name("runs.csv")


@dataclasses.dataclass(frozen=True)
class Run:
    """A run that the product stopped, as it had collapsed, has an accuracy of 0.

    Attributes:
        split: "validation" for a run that tunes the rate, and "test" for one that counts.
        accuracy: Of responses sampled from its last weights, in per cent.
        tokens: Generated before each step, the harvest's included, and then in all.
        curve: The accuracy of each step's own responses to prompts with no prefix.
    """

    task: str
    arm: str
    split: str
    rate: float
    seed: int
    accuracy: float
    updates: int
    tokens: tuple[int, ...]
    curve: tuple[float, ...]

    @property
    def collapsed(self) -> bool:
        """Whether it ended below half of the accuracy that SFT leaves, which is about 40%."""
        return self.accuracy < 20


_FIELDS = [field.name for field in dataclasses.fields(Run)]


def read(file: Path) -> list[Run]:
    with file.open(newline="", encoding="utf-8-sig") as lines:
        return [
            Run(
                task=row["task"],
                arm=row["arm"],
                split=row["split"],
                rate=float(row["rate"]),
                seed=int(row["seed"]),
                accuracy=float(row["accuracy"]),
                updates=int(row["updates"]),
                tokens=tuple(map(int, row["tokens"].split())),
                curve=tuple(map(float, row["curve"].split())),
            )
            for row in csv.DictReader(lines)
        ]


def append(file: Path, run: Run) -> None:
    cells = [" ".join(map(str, value)) if isinstance(value, tuple) else value for value in dataclasses.astuple(run)]
    with file.open("a", newline="", encoding="utf-8") as lines:
        csv.writer(lines, lineterminator="\n").writerows([cells] if lines.tell() else [_FIELDS, cells])
