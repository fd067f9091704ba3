"""A part that hangs is killed and named, and the others still report. Nothing here judges a time."""

import fcntl
import functools
import sys

from perf import gpu, processes

# The call into C keeps the interpreter's lock, as a stuck driver may. The child shares the lock on the file.
HANGS = """
import ctypes, fcntl, os, sys
def stuck_kernel():
    while True:
        ctypes.PyDLL(None).sleep(600)
file = open(sys.argv[1], "w")
fcntl.flock(file, fcntl.LOCK_EX)
os.fork()
print("checking the kernel", file=sys.stderr, flush=True)
stuck_kernel()
"""


def python(*arguments, seconds):
    ended = processes.run([sys.executable, "-S", "-c", *arguments], seconds)
    return {"error": ended.error} if ended.fault else {"output": ended.output}


def test_a_part_that_hangs_shows_where_and_the_rest_still_run(tmp_path):
    lock = tmp_path / "lock"
    parts = [
        gpu.Part("hangs", 3, lambda seconds: python(HANGS, str(lock), seconds=seconds)),
        gpu.Part("fails", 60, lambda seconds: python("1 / 0", seconds=seconds)),
        gpu.Part("works", 60, lambda seconds: python("print('fine')", seconds=seconds)),
    ]
    found = dict(gpu.in_turn(parts, 123))

    hung = found["hangs"]["error"]
    assert "checking the kernel" in hung and "in stuck_kernel" in hung and "killed at its deadline" in hung
    assert "ZeroDivisionError" in found["fails"]["error"] and found["fails"]["error"].endswith("ended with status 1")
    assert found["works"] == {"output": "fine\n"}
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # Would wait for ever if the part's child had outlived it.


def test_unused_time_goes_to_the_next_part_and_later_parts_keep_their_shares(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(gpu.time, "monotonic", lambda: now[0])

    def take(wanted, allowed):
        now[0] += min(wanted, allowed)
        return {"allowed": allowed}

    wants = {"quick": 10, "hangs": 1000, "last": 1000}
    parts = [gpu.Part(name, 1, functools.partial(take, wanted)) for name, wanted in wants.items()]
    assert [result["allowed"] for _, result in gpu.in_turn(parts, 300)] == [100, 190, 100]
    assert now == [300]
