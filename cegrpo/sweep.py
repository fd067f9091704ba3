"""Runs one variant of a sweep, in a folder of its own. Stages that variants have in common run once, under shared/."""

import hashlib
import json
import os
import shutil
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from cegrpo import hosts, paths
from cegrpo.config.checks import resting_on
from cegrpo.config.defaults import defaults
from cegrpo.config.loading import with_absolute_paths
from cegrpo.credit.methods import needs_pool
from cegrpo.report import results
from cegrpo.run_folder import RunFolder
from cegrpo.training.checkpoints import saved_step

FILE = "sweep.json"  # In each of a sweep's runs: what it was started from, and for which config it has finished.
_INHERITED = (
    "format.json",
    "config.json",
    "summary.json",
    "metrics.jsonl",
    "finished.json",
    "prefixes.json",
    "drafts.json",
)
_INHERITED_FOLDERS = ("checkpoints/sft/best", "eval", "skipped", "tensorboard")


def finished(config: ConfigDict, folder: epath.Path, stage: str = "rl") -> bool:
    return RunFolder(folder).read_json(FILE, {}).get("finished") == _fingerprint(config, stage)


def run_variant(config: ConfigDict, folder: epath.Path) -> None:
    from cegrpo.pipeline import Run

    if hosts.from_leader(lambda: finished(config, folder), "looking for a finished run"):
        return
    with Run(config, folder) as run:
        source = None
        if not hosts.from_leader(lambda: _has_trained(run.folder), "looking for checkpoints"):
            for stage in ["sft"] + ["harvest"] * bool(config.rl.steps != 0 and needs_pool(config.rl)):
                source = _shared(config, folder.parent / "shared", stage, source)
        _inherit(run.folder, source)
        run.all()
        if hosts.leads():
            results.write(run.folder, run.open_sandbox)
        _note(run.folder, finished=_fingerprint(config, "rl"))


def _shared(config: ConfigDict, root: epath.Path, stage: str, source: epath.Path | None) -> epath.Path:
    """The folder that has come as far as `stage`. If another worker is at it, this waits."""
    from cegrpo.pipeline import Run

    folder = root / f"{stage}-{_fingerprint(config, stage)}"
    if not hosts.from_leader(lambda: finished(config, folder, stage), "looking for a shared stage"):
        with Run(config, folder, wait=True) as run:
            _inherit(run.folder, source)
            run.until_sft()
            if stage == "harvest":
                run.harvest()
            _note(run.folder, finished=_fingerprint(config, stage))
    return folder


def _fingerprint(config: ConfigDict, stage: str) -> str:
    """Of the values that differ from the defaults, so that a key added in a later release changes nothing."""
    usual = resting_on(defaults(), stage)
    own = {key: value for key, value in resting_on(with_absolute_paths(config), stage).items() if value != usual[key]}
    return hashlib.sha256(json.dumps(own, sort_keys=True).encode()).hexdigest()[:12]


def _has_trained(folder: RunFolder) -> bool:
    return any(saved_step(folder.checkpoints("rl", which)) for which in ("latest", "best"))


def _note(folder: RunFolder, **notes: Any) -> None:
    if folder.writes:
        folder.write_json(FILE, folder.read_json(FILE, {"format": 1}) | notes)


def _inherit(folder: RunFolder, source: epath.Path | None) -> None:
    """Makes `folder` a run that has come as far as `source`, and needs it no more. If cut short, it starts over."""

    def copy() -> None:
        if source is None or folder.read_json(FILE, {}).get("from") == source.name:
            return
        for name in _INHERITED:
            if (data := paths.read(source / name)) is None:
                (folder.path / name).unlink(missing_ok=True)
            else:
                folder.write_bytes(name, data)
        for name in _INHERITED_FOLDERS:
            _copy_tree(source / name, folder.path / name)
        _note(folder, **{"from": source.name})

    hosts.from_leader(copy, "copying a shared stage", patient=True)


def _copy_tree(source: epath.Path, target: epath.Path) -> None:
    """No byte passes through this host where that can be helped: a bucket copies for itself, and a disk links."""
    if paths.names(target):
        target.rmtree()
    if paths.in_bucket(source):
        with paths.blob(source) as old, paths.blob(target) as new:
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
