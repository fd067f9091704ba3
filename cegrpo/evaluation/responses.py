"""Puts benchmarks to a model, a chunk at a time, and saves each chunk. On a pod, every host runs this."""

import dataclasses
import hashlib
import json
import logging
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cegrpo.evaluation.store import GIVEN, Response, Store, chunk_file
from cegrpo.runtime.errors import UserError
from cegrpo.types import Problem, Skipped

# From problems and a seed to each problem's responses.
Respond = Callable[[Sequence[Problem], tuple[int, ...]], Sequence[Sequence[Response] | Skipped]]
# Calls a function on the first host only, and gives its value to all.
FromLeader = Callable[[Callable[[], Any]], Any]

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Suite:
    """A benchmark as it was read. `given` has the code or descriptions that are known beforehand, by problem id."""

    name: str
    source: str
    problems: Sequence[Problem]
    unread: Sequence[Skipped] = ()
    given: Mapping[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """An evaluation under way. `done` has, by kind and benchmark, the chunks that were saved before it began."""

    store: Store
    chunk_sizes: Mapping[str, int]
    done: Mapping[str, Mapping[str, Sequence[int]]]

    def respond(self, name: str, prompts: Sequence[Problem | Skipped], model: Respond, kind: str = "responses") -> None:
        """Makes and saves the chunks that are missing. Their random draws do not depend on which those are."""
        size = self.chunk_sizes[name]
        for start in range(0, len(prompts), size):
            if start in self.done[kind].get(name, ()):
                continue
            chunk = prompts[start : start + size]
            usable = [prompt for prompt in chunk if isinstance(prompt, Problem)]
            replies = iter(model(usable, (zlib.crc32(name.encode()), start)) if usable else ())
            entries = [_entry(prompt.id, prompt if isinstance(prompt, Skipped) else next(replies)) for prompt in chunk]
            self.store.write(chunk_file(kind, name, start), entries)
            log.info("%s: %s to %d of %d problems", name, kind, start + len(chunk), len(prompts))


def begin(
    store: Store,
    suites: Sequence[Suite],
    settings: dict[str, Any],
    scoring: dict[str, Any],
    chunk_size: int,
    from_leader: FromLeader,
) -> Evaluation:
    """Starts an evaluation, resumes one, or adds benchmarks to one.

    Args:
        settings: Whatever bears on the responses. A ValueError names each that differs from the saved one.
        scoring: Whatever bears only on measuring them. It replaces what was saved.
        chunk_size: For benchmarks that have not begun.
    """
    saved, done = from_leader(lambda: _progress(store))
    old, benchmarks = saved.get("settings", settings), dict(saved.get("benchmarks", {}))
    faults = [
        f"{key} was {old.get(key)!r:.80} and is now {new!r:.80}" for key, new in settings.items() if old.get(key) != new
    ]
    for suite in suites:
        entry = {"source": suite.source, "problems": len(suite.problems), "digest": digest(suite)}
        entry["given"] = hashlib.sha256(json.dumps(sorted(suite.given.items())).encode()).hexdigest()
        before = benchmarks.get(suite.name, entry | {"chunk_size": chunk_size})
        if before["problems"] != entry["problems"]:
            faults.append(f"{suite.name} had {before['problems']} usable problems and now has {entry['problems']}")
        elif before["digest"] != entry["digest"]:
            faults.append(f"the questions or images of {suite.name} have changed")
        elif before["given"] != entry["given"]:
            faults.append(f"the given texts of {suite.name} have changed")
        benchmarks[suite.name] = before | entry
    if faults:
        raise UserError(f"{store.path} has responses that were made otherwise: {'; '.join(faults)}. Use a new --label.")
    for suite in suites:
        unread = [
            {"id": row.id, "cluster": f"unread {index}", "unusable": row.reason}
            for index, row in enumerate(suite.unread)
        ]
        store.write(f"problems/{suite.name}.json", [*map(_for_grading, suite.problems), *unread])
    store.save_manifest({"settings": settings, **scoring, "benchmarks": benchmarks})
    return Evaluation(store, {name: entry["chunk_size"] for name, entry in benchmarks.items()}, done)


def _progress(store: Store) -> list[Any]:
    manifest = store.manifest()
    done = {
        kind: {
            name: [start for start, chunk in store.chunks(name, kind).items() if chunk]
            for name in manifest.get("benchmarks", ())
        }
        for kind in ("responses", "drafts")
    }
    if any(starts for own in done.values() for starts in own.values()):
        return [manifest, done]
    # An attempt that saved nothing binds no later one, which may well mend the setting that stopped it.
    if store.read(GIVEN):
        store.write(GIVEN, [])
    return [{}, done]


def digest(suite: Suite) -> str:
    """Of what the model is shown. References are left out, so that a corrected one only changes the grades."""
    hashed = hashlib.sha256()
    for problem in suite.problems:
        hashed.update(json.dumps([problem.id, problem.question, problem.choices]).encode())
        if problem.image is not None:
            hashed.update(problem.image if isinstance(problem.image, bytes) else problem.image.read_bytes())
    return hashed.hexdigest()


def _for_grading(problem: Problem) -> dict[str, Any]:
    metadata = problem.metadata
    is_version = "version" in metadata and "problem_index" in metadata
    question = metadata.get("judge_question") or problem.question
    return {
        "id": problem.id,
        "cluster": f"problem {metadata['problem_index']}" if is_version else f"id {problem.id}",
        "question": str(question),
        "answer": problem.answer,
        "choices": problem.grading_choices,
        "solution": str(metadata.get("solution", "")) if problem.judge_only else None,
        "version": str(metadata["version"]) if is_version else None,
    }


def _entry(id: str, replies: Sequence[Response] | Skipped) -> dict[str, Any]:
    if isinstance(replies, Skipped):
        return {"id": id, "unusable": replies.reason}
    return {"id": id, "responses": [*map(dataclasses.asdict, replies)]}
