"""What the launchers share: topology names, a job's flags and files, and running a tool or printing its command."""

from __future__ import annotations  # The launchers run on the Python that gcloud does, which may be 3.9.

import argparse
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
MAX_CHECKOUT_BYTES = 200_000_000

# Our name of a generation: the cloud's name of it, and its runtime version.
_GENERATIONS = {
    "v4": ("v4", "tpu-ubuntu2204-base"),
    "v5e": ("v5litepod", "v2-alpha-tpuv5-lite"),
    "v5p": ("v5p", "v2-alpha-tpuv5"),
    "v6e": ("v6e", "v2-alpha-tpuv6e"),
}


class ToolError(OSError):
    """gcloud or xpk failed, perhaps only this once."""


@dataclass(frozen=True)
class Topology:
    accelerator: str
    runtime: str


@dataclass(frozen=True)
class Job:
    """The arguments of `cegrpo`, and what to add to its environment, which is never printed."""

    arguments: tuple[str, ...]
    env: dict[str, str] = field(repr=False)


def topology(text: str) -> Topology:
    match = re.fullmatch(r"(\w+)-([1-9][0-9]*)", text.replace("v5litepod", "v5e"))
    if not match or match[1] not in _GENERATIONS:
        raise argparse.ArgumentTypeError(f"{text!r} is not like v6e-64, with one of {', '.join(_GENERATIONS)}")
    generation, runtime = _GENERATIONS[match[1]]
    return Topology(f"{generation}-{match[2]}", runtime)


def name(text: str) -> str:
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not up to 40 small letters, digits and hyphens, from a letter")
    return text


def project(text: str) -> str:
    # xpk pastes it into shell commands.
    if not re.fullmatch(r"[a-z0-9][-a-z0-9.:]*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a project id")
    return text


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def positive(text: str) -> int:
    if count(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not 1 or more")
    return int(text)


def data(text: str) -> str | Path:
    """A gs:// folder as text, or a folder here as a path."""
    if re.fullmatch(r"gs://[^/]+(/.*)?", text):
        return text.rstrip("/")
    if not text or not Path(text).expanduser().is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a folder nor a gs:// path")
    return Path(text).expanduser()


def add_place_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--zone", type=name, help="default: gcloud's compute/zone")
    parser.add_argument("--project", type=project, help="default: gcloud's project")
    parser.add_argument("--dry-run", action="store_true", help="print the commands, and run none")


def add_topology_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--topology", type=topology, required=True, help="such as v5e-4, v5p-64 or v6e-64")


def add_data_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=data, help="a folder, here or on gs://, that each worker gets as `data`")


def add_job_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--env", action="append", default=[], metavar="NAME[=VALUE]", help="set it, by default to its value here"
    )
    parser.epilog = "End with the command: -- cegrpo run --config=..."


def place(args: argparse.Namespace) -> list[str]:
    return [f"--{key}={getattr(args, key)}" for key in ("zone", "project") if getattr(args, key)]


def parse(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    """Parses what stands before `--`. If the parser takes a job, `job` is made of what follows."""
    split = argv.index("--") if "--" in argv else len(argv)
    args, unknown = parser.parse_known_args(argv[:split])
    command = list(argv[split + 1 :])
    if unknown:
        # Only names, as a value may be a secret.
        words = " ".join(word.partition("=")[0] for word in unknown)
        parser.error(f"unrecognized arguments: {words}. A cegrpo command goes after --")
    if "env" not in args:
        if command:
            parser.error("this takes no command after --")
        return args
    if len(command) < 2 or command[0] != "cegrpo":
        parser.error("end with the command to run, such as: -- cegrpo run --config=paper --workdir=gs://BUCKET/run")
    if "--dry-run" in command:
        parser.error("--dry-run goes before --")
    for flag, following in zip(command, [*command[1:], ""]):  # noqa: B905 (3.9 has no `strict`)
        key, equals, value = flag.partition("=")
        if key == "--workdir" and not (value if equals else following).startswith(("gs://", "/")):
            parser.error("--workdir must outlast the workers and be shared by them: give gs:// or a mount's full path")
    args.job = Job(tuple(command[1:]), dict(map(_variable, args.env)))
    return args


def _variable(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", key):
        raise ValueError("--env takes NAME or NAME=VALUE")
    if not equals and key not in os.environ:
        # `--env=$HF_TOKEN` is an easy slip, and would make the secret the name.
        raise ValueError(f"--env: {key if key.isupper() else 'a variable that it names'} is not set here")
    return key, value if equals else os.environ[key]


def _files(folder: Path, skip: Callable[[Path], bool] = lambda _: False) -> Iterator[Path]:
    """The files under a folder, through links."""
    for path in sorted(folder.iterdir()):
        if not skip(path):
            yield from _files(path, skip) if path.is_dir() else [path]


def data_files(folder: Path) -> dict[str, Path]:
    """A data folder's files, by their names on a worker."""
    found = {f"data/{path.relative_to(folder).as_posix()}": path for path in _files(folder)}
    if not found:
        raise ValueError(f"{folder} has no files")
    return found


def checkout_files() -> dict[str, Path]:
    """This checkout as it stands, by relative name, without hidden files, environments, data and outputs."""

    def skip(path: Path) -> bool:
        return (
            path.name.startswith(".")
            or path.name.endswith(("__pycache__", ".egg-info"))
            or (path.parent == CHECKOUT and path.name in ("build", "data", "dist", "runs"))
            or (path / "pyvenv.cfg").exists()
        )

    found, size = {}, 0
    for path in _files(CHECKOUT, skip):
        found[path.relative_to(CHECKOUT).as_posix()] = path
        size += path.stat().st_size
        if size > MAX_CHECKOUT_BYTES:
            raise ValueError(f"the checkout passes {MAX_CHECKOUT_BYTES // 10**6} MB at {path}: move large files out")
    return found


def call(command: Sequence[str], *, dry_run: bool, capture: bool = False, may_ask: bool = False) -> str:
    """Runs a command with no shell, and returns its output if that is captured. A dry run prints it instead."""
    if dry_run:
        print(shlex.join(command))
        return ""
    stdin = None if may_ask else subprocess.DEVNULL
    try:
        done = subprocess.run(command, stdin=stdin, capture_output=capture, text=True, errors="replace")
    except FileNotFoundError:
        raise ValueError(f"{command[0]} is not installed, or not on PATH") from None
    if done.returncode:
        words = " ".join(word for word in command[:5] if not word.startswith("-"))
        raise ToolError(f"`{words}` failed with status {done.returncode}\n{done.stderr or ''}".rstrip())
    return done.stdout or ""


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def exit_status(action: Callable[[], int | None]) -> int:
    """Runs a launcher, and turns the errors that a user can mend into messages."""
    try:
        return action() or 0
    except (ValueError, OSError) as error:
        say(f"launch: {error}")
        return 1
    except KeyboardInterrupt:
        say("launch: interrupted. What was created or started in the cloud is still there, and billed.")
        return 130
