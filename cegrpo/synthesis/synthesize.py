"""Writes traces with two teachers, and keeps those that pass the filter."""

import collections
import contextlib
import dataclasses
import fcntl
import importlib.metadata
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from cegrpo.data.images import open_image
from cegrpo.data.schema import make_problem, read_record
from cegrpo.runtime import files
from cegrpo.runtime.errors import DataError
from cegrpo.synthesis import teachers
from cegrpo.synthesis.cache import Cache, key_of
from cegrpo.synthesis.chat import Reply, image_digest
from cegrpo.synthesis.llm_client import Client, Endpoint
from cegrpo.synthesis.parallel import in_parallel
from cegrpo.tasks.geometry.penalties import leaks_answer
from cegrpo.tasks.geometry.reward import perception_fault
from cegrpo.tasks.geometry.trace import parse
from cegrpo.tasks.scorer import Scorer
from cegrpo.types import Problem, Skipped

FORMAT = 1
MAX_REPLY_CHARS = 100_000


@dataclasses.dataclass(frozen=True)
class Settings:
    """`attempts` is the most times that both teachers are asked about one problem."""

    vision: Endpoint
    solver: Endpoint
    attempts: int = 1
    show_answer: bool = True
    max_tokens: int | None = None
    concurrency: int = 8


@dataclasses.dataclass(frozen=True)
class Rejected:
    """A row with no trace. `reason` starts with its kind and a colon, and `text` is what the teachers last wrote."""

    id: str
    reason: str
    text: str = ""


@dataclasses.dataclass(frozen=True)
class Teachers:
    """Turns a row into a problem with a trace, on any thread."""

    vision: Client
    solver: Client
    scorer: Scorer
    verdicts: Cache
    settings: Settings
    release: str = dataclasses.field(default_factory=lambda: importlib.metadata.version("cegrpo"))

    def teach(self, row: Problem | Skipped) -> Problem | Rejected:
        if isinstance(row, Skipped):
            return Rejected(row.id, f"source: {row.reason}")
        if row.judge_only:
            return Rejected(row.id, "proof: the filter cannot check its answer")
        if row.image is None:
            return Rejected(row.id, "no image: there is no diagram to redraw")
        try:
            # What a problem file cannot hold is not worth paying for.
            choices = list(row.choices or ())
            make_problem(row.id, None, question=row.question, answer=row.answer, choices=choices, metadata={})
            for attempt in range(self.settings.attempts):
                outcome = self._attempt(row, row.image, attempt)
                if isinstance(outcome, Problem):
                    break
        except DataError as error:
            return Rejected(row.id, f"source: {error}")
        return outcome

    def _attempt(self, problem: Problem, image: Path | bytes, attempt: int) -> Problem | Rejected:
        max_tokens = self.settings.max_tokens
        reply = self.vision.ask(teachers.VISION_PROMPT, [image], attempt=attempt, max_tokens=max_tokens)
        perception = teachers.perception_of(reply.text)
        # A program that fails costs no second request.
        if reason := _unusable("vision", reply) or self._once(self.perception_rejection, perception):
            return Rejected(problem.id, reason, reply.text[:MAX_REPLY_CHARS])

        prompt = teachers.solver_prompt(problem, perception, self.settings.show_answer)
        reply = self.solver.ask(prompt, attempt=attempt, max_tokens=max_tokens)
        trace = teachers.trace_of(perception, reply.text[:MAX_REPLY_CHARS])
        reason = _unusable("solver", reply) or self._once(self._filter, trace, problem.answer, problem.grading_choices)
        return Rejected(problem.id, reason, trace) if reason else dataclasses.replace(problem, trace=trace)

    def perception_rejection(self, lines: Sequence[str]) -> str | None:
        assert self.scorer.sandbox is not None
        return perception_fault(self.scorer.sandbox, lines)

    def _filter(self, trace: str, answer: str, choices: tuple[str, ...] | None) -> str | None:
        [reason] = self.scorer.trace_faults([Problem("", None, "", answer, choices, trace)])
        # The paper's filter has no such rule, but SFT would teach what the reward then punishes.
        if reason is None and leaks_answer(trace, parse(trace)):
            return "leak: it announces the answer early, or appeals to a given one"
        return reason

    def _once(self, check: Callable[..., str | None], *arguments: Any) -> str | None:
        """A check's verdict, from disk if this release has made it before, so that resuming runs no code again."""
        key = key_of(self.release, check.__name__, arguments)
        verdict = self.verdicts.get(key)
        if verdict is None:
            verdict = {"reason": check(*arguments)}
            self.verdicts.put(key, verdict)
        return verdict["reason"]


def synthesize(
    source: str, rows: Iterable[Problem | Skipped], out: Path, settings: Settings, scorer: Scorer
) -> dict[str, Any]:
    """Fills `out` with problems.jsonl, its images, rejected.jsonl and report.json, and returns the report.

    Every run goes through all the rows, and the caches answer for those that were done before. The three files of an
    earlier run stay as they are until this one is complete.

    Raises:
        DataError: `out` is in use, or holds anything but a synthesis of `source`.
        EndpointError: A teacher cannot go on.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(_claimed(out, source))
        clients = {
            name: stack.enter_context(Client(endpoint, out / "cache" / name, settings.concurrency))
            for name, endpoint in (("vision", settings.vision), ("solver", settings.solver))
        }
        before = {name: client.tokens() for name, client in clients.items()}
        verdicts = stack.enter_context(contextlib.closing(Cache(out / "cache" / "verdicts.sqlite")))
        teach = Teachers(clients["vision"], clients["solver"], scorer, verdicts, settings).teach
        outcomes = stack.enter_context(contextlib.closing(in_parallel(teach, rows, settings.concurrency)))

        kept, reasons = 0, collections.Counter[str]()
        with (
            files.replacing(out / "report.json") as write_report,
            files.replacing(out / "problems.jsonl") as keep,
            files.replacing(out / "rejected.jsonl") as reject,
            tqdm(outcomes, unit=" rows", disable=None) as progress,
        ):
            for outcome in progress:
                if isinstance(outcome, Problem):
                    keep(_json_line(_record(outcome, out)))
                    kept += 1
                else:
                    reject(_json_line(dataclasses.asdict(outcome)))
                    reasons[outcome.reason.partition(":")[0]] += 1
                progress.set_postfix(kept=kept, refresh=False)
            tokens = {name: client.tokens() for name, client in clients.items()}
            report = {
                "rows": kept + reasons.total(),
                "kept": kept,
                "rejected": dict(reasons.most_common()),
                "tokens": tokens,
                "tokens_this_run": {
                    name: {way: count - before[name][way] for way, count in used.items()}
                    for name, used in tokens.items()
                },
                "settings": vars(settings) | {name: str(client.endpoint) for name, client in clients.items()},
            }
            write_report(_json_line(report))
        return report


def _unusable(teacher: str, reply: Reply) -> str | None:
    if reply.refusal:
        return f"{teacher} refused: {reply.refusal}"
    if reply.truncated:
        return f"{teacher} truncated: it ran out of tokens"
    if len(reply.text) > MAX_REPLY_CHARS:
        return f"{teacher} too long: over {MAX_REPLY_CHARS:,} characters"
    return None if reply.text.strip() else f"{teacher} empty: its reply has no text"


def _record(problem: Problem, out: Path) -> dict[str, Any]:
    """A problem's line in the problem file. Its image is copied, so that the folder can move."""
    image = problem.image
    assert image is not None
    name = f"images/{image_digest(image)[:32]}.{str(open_image(image).format).lower()}"
    with files.writing(out / name):
        if not (out / name).exists():
            files.write(out / name, image if isinstance(image, bytes) else image.read_bytes())
    record = {"id": problem.id, "image": name, "question": problem.question, "choices": problem.choices}
    record |= {"answer": problem.answer, "trace": problem.trace}
    return record | {key: value for key, value in problem.metadata.items() if key not in record}


def _json_line(value: Any) -> bytes:
    return (json.dumps(value, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


@contextlib.contextmanager
def _claimed(out: Path, source: str) -> Iterator[None]:
    """Holds `out` for this process and this source."""
    marker = out / "synthesis.json"
    with files.writing(out):
        if out.exists() and not marker.exists() and (not out.is_dir() or any(out.iterdir())):
            raise DataError(f"{out} exists and is not from `cegrpo data synthesize`; choose a new or empty folder")
        out.mkdir(parents=True, exist_ok=True)
        file = marker.open("ab", buffering=0)
    with file:
        with files.writing(marker):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise DataError(f"another synthesis is running in {out}") from None
            if not marker.stat().st_size:
                file.write(json.dumps({"version": FORMAT, "source": source}).encode() + b"\n")
        stored = read_record(marker)
        files.require_format(stored.get("version"), FORMAT, out)
        if stored.get("source") != source:
            raise DataError(
                f"{out} holds the traces of {stored.get('source')}; choose another folder, "
                f"or if that source has only moved, correct it in {marker}"
            )
        yield
