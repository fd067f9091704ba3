"""Orbax checkpoints of one stage: its latest state, to resume from, and its best weights, to go on with.

A checkpoint is a flat mapping from names to arrays, so it depends on no class of ours and on no mesh.
"""

from pathlib import Path
from typing import Any, TypeVar

import jax
import orbax.checkpoint as ocp

FORMAT = 1
T = TypeVar("T")


class Checkpoints:
    """Keeps the last tree saved to a folder, with a few notes on it. A save is whole or absent."""

    def __init__(self, folder: Path, read_only: bool = False) -> None:
        self._folder = folder
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, cleanup_tmp_directories=not read_only, create=not read_only
        )
        self._manager = ocp.CheckpointManager(folder.absolute(), options=options)

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, *exception: object) -> None:
        self._manager.close()

    @property
    def step(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, tree: Any, **notes: Any) -> None:
        """Copies `tree` off the devices, and writes it in the background."""
        items = ocp.args.Composite(
            arrays=ocp.args.StandardSave(_by_name(tree)),
            notes=ocp.args.JsonSave({"format": FORMAT, **notes}),
        )
        self._manager.save(step, args=items, force=True)

    def wait(self) -> None:
        self._manager.wait_until_finished()

    def notes(self) -> dict[str, Any]:
        self.wait()
        notes = self._manager.restore(self.step, args=ocp.args.Composite(notes=ocp.args.JsonRestore()))["notes"]
        if notes["format"] != FORMAT:
            raise ValueError(f"{self._folder} has format {notes['format']}, and this cegrpo reads {FORMAT}: upgrade it")
        return notes

    def restore(self, like: T) -> T:
        """The saved tree, with the structure and shardings of `like`, whose arrays may be abstract."""
        self.notes()
        wanted = _by_name(abstract(like))
        items = ocp.args.Composite(arrays=ocp.args.StandardRestore(wanted))
        arrays = self._manager.restore(self.step, args=items)["arrays"]
        return jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in wanted])


def saved_step(folder: Path) -> int:
    """The step of the checkpoint in a folder, or 0 if there is none."""
    return max(ocp.utils.checkpoint_steps(folder.absolute()), default=0) if folder.exists() else 0


def abstract(tree: T) -> T:
    """The shapes, dtypes and shardings of a tree, which hold no memory."""
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding), tree)


def _by_name(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="-").removesuffix("-value"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
