"""One side's process: `python -m perf.side SIDE JOBS`. It prints a line of JSON for each job as it ends."""

import gc
import json
import os
import pkgutil
import sys
import traceback

from perf import timing
from perf.cases import Case, Job

# By side and work.
FUNCTIONS = {
    "ours": {
        "sample": "ours:sample",
        "update": "ours:update",
        "step": "step:step",
        "reward": "reward:ours",
        "machine": "machine:limits",
        "weights": "world:weights",
    },
    "transformers": {"sample": "peer_transformers:sample", "update": "peer_transformers:update"},
    "continuous": {"sample": "peer_transformers:continuous"},
    "vllm": {"sample": "peer_vllm:sample"},
    "trl": {"step": "peer_trl:step"},
    "tunix": {"sample": "peer_tunix:sample"},
    "interpreters": {"reward": "reward:interpreters"},
}


def main(side: str, jobs: list[Job]) -> None:
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Libraries print too.
    if side in ("ours", "tunix") and jobs[0].case.work != "reward":
        import jax

        timing.watch_compilation()
        # One program must not run while the next compiles, if that time is to be taken off.
        jax.config.update("jax_cpu_enable_async_dispatch", bool(jobs[0].repeats and not jobs[0].to_beat))
    for job in jobs:
        try:
            result = pkgutil.resolve_name(f"perf.{FUNCTIONS[side][job.case.work]}")(job)
            result |= {"peak_bytes": _peak_bytes(side)}
        except Exception:  # The next job may well fit the device.
            result = {"error": traceback.format_exc()[-1500:]}
        gc.collect()
        print(json.dumps(result), file=results, flush=True)


def _peak_bytes(side: str) -> int:
    """Of the process so far: on its accelerator if it has one."""
    if side in ("transformers", "trl") and (cuda := sys.modules["torch"].cuda).is_initialized():
        return cuda.max_memory_allocated()
    if side == "ours" and "jax" in sys.modules and (stats := sys.modules["jax"].devices()[0].memory_stats()):
        return stats["peak_bytes_in_use"]
    return timing.peak_resident_bytes()


if __name__ == "__main__":
    main(sys.argv[1], [Job(**job | {"case": Case(**job["case"])}) for job in json.loads(sys.argv[2])])
