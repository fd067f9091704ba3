"""Runs one variant of a sweep, in a folder of its own. Stages that variants have in common run once, under shared/."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from cegrpo.config.checks import keys_affecting
from cegrpo.config.keys import defaults
from cegrpo.config.loading import with_absolute_paths
from cegrpo.runtime import files, multihost
from cegrpo.runtime.workdir import Workdir
from cegrpo.tasks.sandbox import Sandbox
from cegrpo.training.checkpoints import saved_step

FILE = "sweep.json"  # In each of a sweep's runs: what it was started from, and for which config it has finished.
_INHERITED = (
    "format.json",
    "config.json",
    "summary.json",
    "metrics.jsonl",
    "finished.json",
    "prefixes.json",
    "draft_examples.json",
)
_INHERITED_FOLDERS = ("checkpoints/sft/best", "eval", "skipped", "tensorboard")


def finished(config: ConfigDict, folder: epath.Path, stage: str = "rl") -> bool:
    return Workdir(folder).read_json(FILE, {}).get("finished") == _fingerprint(config, stage)


def run_variant(config: ConfigDict, folder: epath.Path, report: Callable[[Workdir, Sandbox | None], object]) -> None:
    """`report` writes the run's page. Only then does the run count as finished."""
    from cegrpo.stages import pipeline, settings
    from cegrpo.stages.opening import open_environment, open_run

    if multihost.broadcast(lambda: finished(config, folder), "looking for a finished run"):
        return
    with open_run(config, folder) as (setup, workdir), setup.precision():
        source = None
        if not multihost.broadcast(lambda: _has_trained(workdir), "looking for checkpoints"):
            has_rl = config.rl.steps != 0
            if has_rl:
                pipeline.check_choices(setup, workdir)
            source = _shared(config, folder.parent / "shared", "sft", None)
            if has_rl and settings.method_of(config).uses_pool:
                source = _shared(config, folder.parent / "shared", "harvest", source)
        _inherit(workdir, source)
        with open_environment(setup) as env:
            pipeline.run(setup, workdir, env)
            if multihost.is_main():
                report(workdir, env.scorer.sandbox)
        _note(workdir, finished=_fingerprint(config, "rl"))


def _shared(config: ConfigDict, root: epath.Path, stage: str, source: epath.Path | None) -> epath.Path:
    """The folder that has come as far as `stage`. If another worker is at it, this waits."""
    from cegrpo.stages import pipeline
    from cegrpo.stages.opening import open_environment, open_run

    folder = root / f"{stage}-{_fingerprint(config, stage)}"
    if multihost.broadcast(lambda: finished(config, folder, stage), "looking for a shared stage"):
        return folder
    with open_run(config, folder, wait=True) as (setup, workdir), setup.precision():
        _inherit(workdir, source)
        with open_environment(setup) as env:
            pipeline.run(setup, workdir, env, until=stage)
        _note(workdir, finished=_fingerprint(config, stage))
    return folder


def _fingerprint(config: ConfigDict, stage: str) -> str:
    """Of the values that differ from the defaults, so that a key added in a later release changes nothing."""
    usual = keys_affecting(defaults(), stage)
    own = {
        key: value for key, value in keys_affecting(with_absolute_paths(config), stage).items() if value != usual[key]
    }
    return hashlib.sha256(json.dumps(own, sort_keys=True).encode()).hexdigest()[:12]


def _has_trained(folder: Workdir) -> bool:
    return any(saved_step(folder.checkpoints("rl", which)) for which in ("latest", "best"))


def _note(folder: Workdir, **notes: Any) -> None:
    if folder.writes:
        folder.write_json(FILE, folder.read_json(FILE, {"format": 1}) | notes)


def _inherit(folder: Workdir, source: epath.Path | None) -> None:
    """Makes `folder` a run that has come as far as `source`, and needs it no more. If cut short, it starts over."""

    def copy() -> None:
        if source is None or folder.read_json(FILE, {}).get("from") == source.name:
            return
        for name in _INHERITED:
            if (data := files.read(source / name)) is None:
                (folder.path / name).unlink(missing_ok=True)
            else:
                folder.write_bytes(name, data)
        for name in _INHERITED_FOLDERS:
            _copy_tree(source / name, folder.path / name)
        _note(folder, **{"from": source.name})

    multihost.broadcast(copy, "copying a shared stage", patient=True)


def _copy_tree(source: epath.Path, target: epath.Path) -> None:
    """No byte passes through this host where that can be helped: a bucket copies for itself, and a disk links."""
    if files.names(target):
        target.rmtree()
    if files.in_bucket(source):
        with files.blob(source) as old, files.blob(target) as new:
            for blob in old.bucket.list_blobs(prefix=f"{old.name}/"):
                copy, token = new.bucket.blob(new.name + blob.name.removeprefix(old.name)), None
                while token := copy.rewrite(blob, token=token)[0]:
                    pass
    elif source.exists():
        shutil.copytree(source, target, copy_function=_link_or_copy, dirs_exist_ok=True)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Not every file system has links.
        shutil.copyfile(source, target)
