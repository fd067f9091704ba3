"""Runs commands, one after another, with whichever cegrpo is on the path. JAX starts, and each program compiles, once.

Each line of input is a JSON list: a function's name and its arguments. Each line of output is its result. The released
code runs this file too, so it uses only what is public.
"""

import base64
import contextlib
import dataclasses
import io
import json
import os
import runpy
import sys
from pathlib import Path

import cegrpo


def command(*arguments):
    """The exit status of `python -m cegrpo`, and what it prints."""
    sys.argv, status = ["cegrpo", *arguments, "--json"], 0
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            runpy.run_module("cegrpo", run_name="__main__")
        except SystemExit as end:
            status = end.code or 0
    return status, json.loads(output.getvalue() or "null")


def problems(split, data, workdir):
    """A split's rows, with their images in base64. `data` has the config's keys that differ from the smoke preset's."""
    config = cegrpo.load_config("smoke")
    config.data.update(data)
    rows = []
    for problem in cegrpo.Experiment(config, workdir).problems(split):
        image = problem.image.read_bytes() if isinstance(problem.image, Path) else problem.image
        rows.append(dataclasses.asdict(problem) | {"image": image and base64.b64encode(image).decode()})
    return rows


def imported():
    """The files of the project's modules that are loaded."""
    own = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] in ("cegrpo", "flaxvlm")]
    return [module.__file__ for module in own if module.__file__]


if __name__ == "__main__":
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Nothing that a library prints can then pass for a result.
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        result = {"command": command, "problems": problems, "imported": imported}[name](*arguments)
        print(json.dumps(result), file=results, flush=True)
