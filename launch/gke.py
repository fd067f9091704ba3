#!/usr/bin/env python3
"""Submits a cegrpo command to a GKE cluster, through XPK. See docs/tpu.md."""

from __future__ import annotations

import argparse
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import job

_GRACE_SECONDS = 600


def quote(word: str) -> str:
    """A word for bash that also passes, unchanged, through XPK's YAML block and Kubernetes' expansion of `$`."""
    if re.fullmatch(r"[ -~]*", word) and "$" not in word:
        return shlex.quote(word)
    return "$'" + re.sub(rb"[^\w./=:-]", lambda match: b"\\x%02x" % match[0][0], os.fsencode(word)).decode() + "'"


def submit(args: argparse.Namespace) -> None:
    """XPK adds the checkout to a plain Python image, and each pod installs it as a TPU VM does."""
    for key, value in args.job.env.items():
        if not value.isprintable() or set(value) & set('"\\$'):
            raise ValueError(f"XPK cannot pass {key}: its value has a double quote, backslash, $ or control character")
    if args.job.env and any(flag.startswith("--dr") for flag in args.create_flag):
        raise ValueError("XPK's own dry run would print the values of --env: use --dry-run")
    files = job.checkout_files()
    if isinstance(args.data, Path):
        files.update(job.data_files(args.data))
    fetch = [f"--data={args.data}"] if isinstance(args.data, str) else []
    # XPK signals the subshell that it starts the command in, so that must be the command itself.
    command = ["exec", "python3", "launch/worker.py", "become", *fetch, "--", *args.job.arguments]
    with tempfile.TemporaryDirectory() as folder:
        app, env = Path(folder, "app"), Path(folder, "env")
        if not args.dry_run:
            for name, path in files.items():
                (app / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, app / name)
            env.write_text("".join(f"{key}={value}\n" for key, value in args.job.env.items()), encoding="utf-8")
        flags = {
            "workload": args.name,
            "cluster": args.cluster,
            "tpu-type": args.topology.accelerator,
            "base-docker-image": "python:3.11",
            "script-dir": app,
            "env-file": env,
            "max-restarts": args.restarts,
            "restart-on-exit-codes": 75,  # Beside XPK's own, which are those of signals.
            "termination-grace-period-seconds": _GRACE_SECONDS,
            "command": " ".join(map(quote, command)),
        }
        if args.slices > 1:
            flags = {"num-slices": args.slices, **flags}
        words = [*job.place(args), *args.create_flag, *(f"--{key}={value}" for key, value in flags.items())]
        job.call(["xpk", "workload", "create", *words], dry_run=args.dry_run, may_ask=True)


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("name", type=job.name, help="the workload's name")
    parser.add_argument("--cluster", type=job.name, required=True)
    job.add_topology_flag(parser)
    parser.add_argument("--slices", type=job.positive, default=1, help="how many of that topology (default 1)")
    job.add_place_flags(parser)
    job.add_data_flag(parser)
    job.add_job_flags(parser)
    parser.add_argument("--restarts", type=job.count, default=50, help="after preemptions and failures (default 50)")
    parser.add_argument("--create-flag", action="append", default=[], help="for xpk: --create-flag=--priority=high")
    return job.exit_status(lambda: submit(job.parse(parser, argv)))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
