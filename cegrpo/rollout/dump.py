"""The groups that RL saves to be read: trees/STEP.json, and their diagrams. docs/report.md lists the keys."""

import dataclasses
import hashlib
import io
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from cegrpo.data.images import open_image
from cegrpo.runtime import files
from cegrpo.runtime.errors import DataError, UserError
from cegrpo.runtime.workdir import Workdir
from cegrpo.types import Group, Score, Span

FORMAT = 2  # A record with no "format" is of the first, which has no events and no diagram.
DIAGRAM_PIXELS = 512  # The longer side, at most.

Record = dict[str, Any]
Pieces = Callable[[Iterable[int]], list[bytes]]
Spans = Callable[[Sequence[bytes]], Sequence[Span]]


def save(folder: Workdir, step: int, groups: Sequence[Group], pieces: Pieces, spans: Spans, count: int) -> None:
    """Stores `count` of a step's groups, those whose rewards differ most coming first."""
    if folder.writes:
        chosen = sorted(_choose(groups, count), key=lambda group: -np.ptp(group.rewards))
        trees = [record(g, pieces, spans) | {"diagram": _store(folder, g.prompt.problem.image)} for g in chosen]
        folder.save_trees(step, trees)


def record(group: Group, pieces: Pieces, spans: Spans) -> Record:
    """A group as JSON values. `fork` and the events' places count the characters of a branch's whole `response`."""
    problem, prefix = group.prompt.problem, pieces(group.prompt.prefix)
    unknown = [np.nan] * len(prefix)
    before = group.prompt.entropies if len(group.prompt.entropies) == len(prefix) else unknown
    branches = []
    for index, completion in enumerate(group.completions):
        own = pieces(completion.ids.tolist())
        varies = group.token_advantages and len(np.unique(group.token_advantages[index])) > 1
        credit = [*unknown, *group.token_advantages[index]] if varies else []
        branches.append(
            {
                "text": _text(own).splitlines(),
                "reward": float(group.rewards[index]),
                "advantage": float(group.advantages[index]),
                "score": dataclasses.asdict(group.scores[index]),
                "response": _text(prefix + own),
                "events": events(prefix + own, [*before, *completion.entropies], spans, credit),
                "tokens": len(own),
                "truncated": bool(completion.truncated),
            }
        )
    return {
        "format": FORMAT,
        "problem": problem.id,
        "question": problem.question,
        "choices": problem.choices and [*problem.choices],
        "reference": problem.answer,
        "prefix": _text(prefix).splitlines(),
        "fork": len(_text(prefix)),
        "outcome_changed": _outcome_changed(group),
        "branches": branches,
    }


def events(
    pieces: Sequence[bytes], entropies: Sequence[float], spans: Spans, advantages: Sequence[float] = ()
) -> list[Record]:
    """Each event's kind, its place among the characters, and its tokens' means: None if one is NaN or missing."""

    def mean(values: Sequence[float], span: Span) -> float | None:
        own = values[span.start : span.end]
        return float(np.mean(own)) if len(values) >= span.end and np.isfinite(own).all() else None

    return [
        {
            "kind": span.kind,
            "start": len(_text(pieces[: span.start])),
            "end": len(_text(pieces[: span.end])),
            "entropy": mean(entropies, span),
            "advantage": mean(advantages, span),
        }
        for span in spans(pieces)
    ]


def thumbnail(image: Image.Image) -> bytes:
    """An image as a small WebP file: upright, and on white."""
    picture = ImageOps.exif_transpose(image)
    if picture.mode.startswith("I") and np.asarray(picture).max() > 255:  # Pillow would clip 16 bits to white.
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    picture = picture.convert("RGBA")
    picture.thumbnail((DIAGRAM_PIXELS, DIAGRAM_PIXELS))
    file = io.BytesIO()
    Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB").save(
        file, "WEBP", quality=90, method=2
    )
    return file.getvalue()


def steps(folder: Workdir) -> list[int]:
    """The steps that have saved trees, in order."""
    names = files.names(folder.path / "trees")
    return sorted(int(name.removesuffix(".json")) for name in names if re.fullmatch(r"[0-9]{6,}\.json", name))


def load(folder: Workdir, step: int) -> list[Record]:
    """A step's records, in today's form whichever version saved them."""
    name = f"trees/{step:06}.json"
    if (saved := folder.read_json(name)) is None:
        raise UserError(f"{folder.path} has no trees of step {step}")
    try:
        if (version := max(tree.get("format", 1) for tree in saved) if saved else 1) <= FORMAT:
            return [_completed(tree) for tree in saved]
    except (KeyError, TypeError, AttributeError, ValueError, OverflowError) as error:
        raise UserError(f"{folder.path / name} is damaged: {type(error).__name__}: {error}") from error
    raise UserError(f"{folder.path / name} has format {version}, and this cegrpo reads {FORMAT}: upgrade it")


def diagram(folder: Workdir, tree: Record) -> bytes | None:
    """The WebP file of a record's diagram, if it has one that is still there."""
    name = tree.get("diagram") or ""
    return files.read(folder.path / name) if re.fullmatch(r"diagrams/\w+\.webp", name) else None


def _completed(tree: Record) -> Record:
    """With every key, and each of its type. The first format kept text as lines only, and so lost the last newline."""
    prefix = "".join(f"{line}\n" for line in tree["prefix"])
    branches = []
    for branch in tree["branches"]:
        text = "\n".join(branch["text"])
        joint = prefix[:-1] if text[:1] in ("\n", ">") else prefix  # The fork fell before a line's end, or a tag's.
        events = [
            {"kind": str(e["kind"]), "start": int(e["start"]), "end": int(e["end"])}
            | {key: None if e.get(key) is None else float(e[key]) for key in ("entropy", "advantage")}
            for e in branch.get("events", ())
        ]
        branches.append(
            {"tokens": None, "truncated": False}
            | branch
            | {key: float(branch[key]) for key in ("reward", "advantage")}
            | {"response": str(branch.get("response", joint + text)), "events": events}
            | {"score": dataclasses.asdict(_score(branch["score"]))}
        )
    if not branches:
        raise UserError("a tree has no branches")
    return (
        tree
        | {key: str(tree[key]) for key in ("problem", "question", "reference")}
        | {"choices": [*map(str, tree.get("choices") or ())] or None, "fork": int(tree.get("fork", len(prefix)))}
        | {"diagram": tree.get("diagram") and str(tree["diagram"]), "branches": branches}
        | {"outcome_changed": len({branch["score"]["correct"] for branch in branches}) > 1}
    )


def _score(saved: Record) -> Score:
    terms = {key: float(saved[key]) for key in ("total", "action_rate", "penalty", "duplicate", "repetition", "leak")}
    return Score(valid=bool(saved["valid"]), correct=bool(saved["correct"]), error=saved["error"], **terms)


def _choose(groups: Sequence[Group], count: int) -> list[Group]:
    """Groups whose rewards differ, forks and ordinary ones in turn, and from a count of 3 one that is tied.

    Of each kind, those whose outcome changed come first, and then those whose diagram this host has.
    """
    ranked = sorted(groups, key=lambda group: (not _outcome_changed(group), group.prompt.problem.image is None))
    differing = [group for group in ranked if not group.tied]
    tied = [group for group in ranked if group.tied]
    kinds = [g for g in differing if g.prompt.prefix], [g for g in differing if not g.prompt.prefix]
    in_turn = [group for pair in itertools.zip_longest(*kinds) for group in pair if group]
    return (in_turn[: count - bool(tied and count >= 3)] + tied)[:count]


def _outcome_changed(group: Group) -> bool:
    return len({bool(score.correct) for score in group.scores}) > 1


def _store(folder: Workdir, image: Path | bytes | None) -> str | None:
    """The name of the image's thumbnail in the folder. Equal images share one."""
    try:
        data = thumbnail(open_image(image)) if image else None
    except DataError:  # It has gone since it was sampled, which is no reason to stop training.
        return None
    if not data:
        return None
    name = f"diagrams/{hashlib.sha256(data).hexdigest()[:16]}.webp"
    if files.read(folder.path / name) is None:
        folder.write_bytes(name, data)
    return name


def _text(pieces: Sequence[bytes]) -> str:
    return b"".join(pieces).decode(errors="replace")
