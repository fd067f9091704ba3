"""The files of one evaluation: one model, put to any number of benchmarks with one set of settings."""

import dataclasses
import re
from pathlib import Path
from typing import Any, Self

from cegrpo.runtime.errors import UserError
from cegrpo.runtime.workdir import Workdir

FORMAT = 1
MANIFEST, GIVEN, INDEX = "evaluation.json", "given.json", "benchmarks/index.json"
_LABEL = re.compile(r"[A-Za-z0-9][\w.+-]{0,63}", re.ASCII)


@dataclasses.dataclass(frozen=True)
class Response:
    text: str
    tokens: int
    truncated: bool


@dataclasses.dataclass(frozen=True)
class Row:
    """A benchmark's row, with all that grading needs.

    Attributes:
        cluster: Rows that share it are not independent.
        question: For a judge.
        solution: Set for a proof, and only then.
        version: MathVerse's.
        unusable: Why it could not be read or put to the model.
    """

    id: str
    cluster: str
    question: str = ""
    answer: str = ""
    choices: tuple[str, ...] | None = None
    solution: str | None = None
    version: str | None = None
    unusable: str | None = None
    responses: tuple[Response, ...] = ()


def check_label(label: str) -> None:
    if not _LABEL.fullmatch(label) or label == Path(INDEX).name:
        raise UserError(f"a label is up to 64 letters, digits, '_', '.', '+' or '-', which {label[:80]!r} is not")


@dataclasses.dataclass(frozen=True)
class Store:
    """The evaluation whose files' names in `folder` start with `prefix`."""

    folder: Workdir
    prefix: str = ""

    @classmethod
    def labelled(cls, run: Workdir, label: str) -> Self:
        check_label(label)
        return cls(run, f"benchmarks/{label}/")

    @classmethod
    def all_in(cls, place: str) -> list[Self]:
        """The evaluation in a folder, or those of the run in it."""
        folder = Workdir(place)
        if cls(folder).manifest():
            return [cls(folder)]
        stores = [cls.labelled(folder, label) for label in folder.read_json(INDEX, [])]
        return [store for store in stores if store.manifest()]

    @classmethod
    def find(cls, place: str) -> Self:
        """The evaluation in a folder, which may also be that of a run with only one."""
        if not (stores := cls.all_in(place)):
            raise UserError(f"{place} holds no evaluation: run `cegrpo eval --benchmark=SOURCE`")
        if len(stores) > 1:
            raise UserError(f"{place} holds several evaluations, so name one: {', '.join(s.path for s in stores)}")
        return stores[0]

    @property
    def path(self) -> str:
        return f"{self.folder.path}/{self.prefix}".rstrip("/")

    def read(self, name: str, default: Any = None) -> Any:
        return self.folder.read_json(self.prefix + name, default)

    def write(self, name: str, content: Any) -> None:
        self.folder.write_json(self.prefix + name, content)

    def publish(self, name: str, content: Any, markdown: str) -> None:
        self.write(f"{name}.json", content)
        self.folder.write_text(f"{self.prefix}{name}.md", markdown + "\n")

    def manifest(self) -> dict[str, Any]:
        """The settings, and an entry for each benchmark. Empty before the evaluation has begun."""
        manifest = self.read(MANIFEST, {})
        version = manifest.get("format") if isinstance(manifest, dict) else None
        if manifest != {} and version != FORMAT:
            raise UserError(f"{self.path}/{MANIFEST} has format {version}, and this cegrpo reads {FORMAT}: upgrade it")
        return manifest

    def save_manifest(self, manifest: dict[str, Any]) -> None:
        if self.prefix and self.folder.writes:
            self.folder.write_json(INDEX, sorted({*self.folder.read_json(INDEX, []), Path(self.prefix).name}))
        self.write(MANIFEST, {"format": FORMAT} | manifest)

    def chunks(self, name: str, kind: str = "responses") -> dict[int, list[dict[str, Any]] | None]:
        """By the index of its first problem, each chunk of a benchmark, or None where it is still to be made."""
        entry = self.manifest()["benchmarks"][name]
        starts = range(0, entry["problems"], entry["chunk_size"])
        return {start: self.read(chunk_file(kind, name, start)) for start in starts}

    def rows(self, name: str, kind: str = "responses") -> list[Row] | None:
        """Every row of a benchmark with its responses, or None if some are still to be made."""
        chunks = self.chunks(name, kind).values()
        if None in chunks:
            return None
        made = iter(entry for chunk in chunks for entry in chunk or ())
        try:
            saved = [row if row.get("unusable") else row | next(made) for row in self.read(f"problems/{name}.json")]
            return [Row(**row | {"responses": tuple(Response(**r) for r in row.get("responses", ()))}) for row in saved]
        except (TypeError, AttributeError, StopIteration) as error:
            raise UserError(f"the files of {name} in {self.path} are damaged or missing") from error


def chunk_file(kind: str, name: str, start: int) -> str:
    return f"{kind}/{name}/{start:06}.json"
