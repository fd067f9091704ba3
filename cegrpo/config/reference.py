"""Writes the tables of keys in docs/config.md: `python -m cegrpo.config.reference docs/config.md`."""

import sys
from pathlib import Path

from cegrpo.config.keys import SECTIONS, Key

MARK = "<!-- What follows is written by `python -m cegrpo.config.reference docs/config.md`. -->\n"


def tables() -> str:
    lines = []
    for title, keys in SECTIONS.items():
        lines += ["", f"### {title}", "", "| Key | Default | Meaning | Must be | Fixed from |", "|---|---|---|---|---|"]
        for key in keys:
            bound = key.bound.text.replace("**", r"\*\*")
            lines.append(f"| `{key.name}` | {_default(key)} | {key.about} | {bound} | {key.stage or ''} |")
    return "\n".join(lines) + "\n"


def rewritten(page: str) -> str:
    """The page, with today's tables after its mark."""
    return page.partition(MARK)[0] + MARK + tables()


def _default(key: Key) -> str:
    if key.optional:
        return "unset"
    return "" if key.default == "" else f"`{key.default}`"


if __name__ == "__main__":
    file = Path(sys.argv[1])
    file.write_text(rewritten(file.read_text(encoding="utf-8")), encoding="utf-8")
