"""Copies a stage's metrics to Weights & Biases, where `wandb.project` asks for it."""

import contextlib
import logging
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from cegrpo.runtime import files
from cegrpo.runtime.errors import UserError
from cegrpo.runtime.workdir import Workdir

FILE, FORMAT = "wandb.json", 1
PATIENCE_SECONDS = 60  # By default the service's client waits for ever, for a login and for the last uploads.
log = logging.getLogger(__name__)


def require(project: str) -> None:
    """Refuses a project that cannot be logged to for want of the package."""
    if not project:
        return
    try:
        # A name from it: the client's folder of logs, ./wandb, imports as an empty package.
        from wandb import init  # noqa: F401
    except ImportError as error:
        raise UserError(f"wandb.project is set, so run `pip install wandb`, or set it empty ({error})") from error


@contextlib.contextmanager
def tracked(folder: Workdir, stage: str, after: int) -> Iterator[Callable[[int, dict[str, Any]], None]]:
    """A function that logs a step of a stage which goes on after step `after`, as the folder's config says.

    Each stage is one W&B run, which resumes when the stage does. A failure of W&B's is a warning, and ends the copying.
    """
    config = folder.read_json("config.json", {}) if folder.writes else {}
    run: Any = None
    if project := config.get("wandb", {}).get("project"):
        run_id = _run_id(folder, stage, resumed=after > 0)
        with _optional():
            import wandb

            run = wandb.init(
                project=project,
                id=run_id,
                name=f"{folder.path.name}/{stage}",
                group=folder.path.name,
                job_type=stage,
                config=config,
                resume="allow",
                allow_val_change=True,
                reinit="create_new",  # The user's own W&B run, if there is one, goes on.
                settings={"console": "off", "login_timeout": PATIENCE_SECONDS, "finish_timeout": PATIENCE_SECONDS},
            )
    working = run is not None

    def record(step: int, metrics: dict[str, Any]) -> None:
        nonlocal working
        if working:
            working = False
            with _optional():
                run.log(metrics, step=step, commit=True)  # W&B drops a step that it has from before a crash.
                working = True

    exit_code = 1
    try:
        yield record
        exit_code = 0
    finally:
        if run is not None:
            with _optional():
                run.finish(exit_code=exit_code)


def _run_id(folder: Workdir, stage: str, resumed: bool) -> str:
    saved = folder.read_json(FILE, {"format": FORMAT})
    if not isinstance(saved, dict) or "format" not in saved:
        raise UserError(f"{folder.path / FILE} is damaged: delete it, and the stage gets a new W&B run")
    files.require_format(saved["format"], FORMAT, folder.path / FILE)
    if not resumed or stage not in saved:
        saved[stage] = uuid.uuid4().hex
        folder.write_json(FILE, saved)
    return saved[stage]


@contextlib.contextmanager
def _optional() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client raises many kinds, and none is a reason to lose a run.
        log.warning("Going on without Weights & Biases, which failed: %s: %s", type(error).__name__, error)
