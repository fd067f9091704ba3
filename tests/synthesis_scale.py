"""Measures `cegrpo data synthesize` against a loopback teacher: `python tests/synthesis_scale.py 200 2000`.

Every row has its own image, program and trace, so that no cache helps the first run.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from examples import ANSWER, TRACE
from fake_endpoint import serve

PERCEPTION, SOLUTION = TRACE.removeprefix("<perception>\n").split("\n</perception>\n")
PROGRAM = "\n".join(line[3:] for line in PERCEPTION.split("\n"))


def measure(rows, folder):
    with (folder / "source.jsonl").open("w") as file:
        for number in range(rows):
            Image.new("RGB", (400, 300), number).save(folder / f"{number}.png")
            print(json.dumps({"image": f"{number}.png", "question": "Find AO.", "answer": ANSWER}), file=file)

    def reply(request):
        server.requests.clear()  # A child's peak memory counts its parent's at the time of the spawn.
        return f"{PROGRAM}\n# {hash(request.images[0])}" if request.images else SOLUTION

    with serve(reply) as server:
        command = [sys.executable, "-m", "cegrpo", "data", "synthesize", str(folder / "source.jsonl")]
        command += [f"--out={folder / 'out'}", f"--vision=v,{server.url}", f"--solver=s,{server.url}"]
        for run in ("first", "again"):
            start = time.monotonic()
            _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
            assert status == 0
            cpu, wall = usage.ru_utime + usage.ru_stime, time.monotonic() - start
            print(f"{rows} rows, {run}: {cpu:.1f} s CPU, {wall:.1f} s wall, peak {usage.ru_maxrss / 1024:.0f} MiB")


if __name__ == "__main__":
    for count in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as temporary:
            measure(int(count), Path(temporary))
