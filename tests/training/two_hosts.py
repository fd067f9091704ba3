"""One of two hosts that save the same steps in two folders at once, taking turns to be late, and then step 9."""

import os
import sys
import time

import jax
import numpy as np

from cegrpo.training.checkpoints import Checkpoints

folder, address, index = sys.argv[1], sys.argv[2], int(sys.argv[3])
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address)
sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))


def tree(step):
    return [jax.make_array_from_callback((8,), sharding, lambda part: np.arange(step, step + 8, dtype=np.int32)[part])]


with Checkpoints(f"{folder}/latest") as latest, Checkpoints(f"{folder}/best") as best:
    for step in (1, 2, 3):
        time.sleep(0.3 * ((step + index) % 2))
        best.save(step, tree(step))
        latest.save(step, tree(step))
with Checkpoints(f"{folder}/latest") as latest:
    print("restored", [shard.data.tolist() for shard in latest.restore(tree(0))[0].addressable_shards], flush=True)
    latest.save(9, tree(9))
    try:
        latest.wait()
    except OSError as error:
        print(error, flush=True)
        os._exit(1)  # An ordinary exit would wait for the other host.
