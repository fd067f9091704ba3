"""Saves 2 MB in a folder with room for 1, and prints what came of each way of finding out."""

import contextlib
import json
import resource
import sys
from pathlib import Path

import jax
import numpy as np

from cegrpo.training.checkpoints import Checkpoints

folder, limited = Path(sys.argv[1]), "limit" in sys.argv[2:]
small = {"weights": jax.device_put(np.ones(2, np.float32))}
large = {"weights": jax.device_put(np.random.default_rng(0).integers(2**31, size=500_000, dtype=np.int32))}


def outcome(then):
    message = None
    try:
        with Checkpoints(folder) as checkpoints:
            checkpoints.save(2, large)
            then(checkpoints)
    except OSError as error:
        message = str(error)
    with Checkpoints(folder, read_only=True) as checkpoints:
        return {"error": message, "restored": checkpoints.restore(small)["weights"].tolist()}


with Checkpoints(folder) as first:
    first.save(1, small)
if limited:
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
outcomes = {
    "wait": outcome(lambda checkpoints: [checkpoints.wait(), sys.exit("wait did not raise")]),
    "save": outcome(lambda checkpoints: [checkpoints.save(3, small), sys.exit("save did not raise")]),
    "close": outcome(lambda checkpoints: None),
}
if limited:
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
else:
    with contextlib.suppress(OSError):
        (folder / "filler").write_bytes(bytes(2**20))
print(json.dumps(outcomes | {"no room at all": outcome(lambda checkpoints: None)}))
