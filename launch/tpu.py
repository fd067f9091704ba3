#!/usr/bin/env python3
"""Runs cegrpo on one or more Cloud TPU slices, through gcloud. See docs/tpu.md."""

from __future__ import annotations

import argparse
import dataclasses
import re
import sys
from collections.abc import Callable, Sequence

import job
import slices
import watch


def create(tpu: slices.Slices, args: argparse.Namespace) -> None:
    """Queue the slice, and wait until it is active."""
    tpu.request(_request(args))
    found = tpu.wait()
    if found.state != "ACTIVE" and not tpu.dry_run:
        raise ValueError(f"{tpu.name} is {found.state}. {found.error}".rstrip())


def install(tpu: slices.Slices, args: argparse.Namespace) -> None:
    """Install this checkout, and copy the data, on every worker."""
    with slices.packed(args.data, tpu.dry_run) as upload:
        tpu.install(upload)


def start(tpu: slices.Slices, args: argparse.Namespace) -> None:
    """Start a cegrpo command on every worker, and return."""
    # Asked first, so that idle workers do not start without the busy ones.
    if any(report.running for report in tpu.reports()):
        raise ValueError(f"a command is running on {tpu.name}: stop it first")
    tpu.start(args.job)


def run(tpu: slices.Slices, args: argparse.Namespace) -> int:
    """Create, install and start, and again after each preemption, until the command ends."""
    with slices.packed(args.data, tpu.dry_run) as upload:
        if tpu.dry_run:
            create(tpu, args)
            tpu.install(upload)
            tpu.start(args.job)
            print(f"# Every {slices.POLL_SECONDS:g} s until the command ends:")
            status(tpu, args)
            print("# After a preemption, this and then all of the above:")
            tpu.delete()
            if args.delete:
                print("# When the command has ended:")
                tpu.delete()
            return 0
        try:
            result = watch.Watch(tpu, _request(args), upload, args.job, args.retries).run()
        except job.ToolError as error:
            raise job.ToolError(f"{error}\n{tpu.name} may still exist, and be billed: see `status`") from None
    job.say({0: "The command is done.", watch.STOPPED: "The command was stopped."}.get(result, "The command failed."))
    if args.delete and result != watch.STOPPED:
        tpu.delete()
    else:
        job.say(f"A slice is billed until you `delete {tpu.name}`.")
    return result


def status(tpu: slices.Slices, args: argparse.Namespace) -> None:
    """Show the state of the slice, and of each worker's command."""
    found = tpu.resource()
    if not tpu.dry_run:
        print(f"{tpu.name} is {found.state}. {found.error}".rstrip())
    if found.state == "ACTIVE" or tpu.dry_run:
        for report in tpu.reports():
            print(report)


def logs(tpu: slices.Slices, args: argparse.Namespace) -> None:
    """Follow the workers' logs."""
    tpu.logs(args.worker, args.lines, args.follow)


def stop(tpu: slices.Slices, args: argparse.Namespace) -> None:
    """Have the command save and end, and wait for that."""
    tpu.stop(0 if args.kill else slices.SAVE_SECONDS, kill=args.kill, for_good=True)


def delete(tpu: slices.Slices, args: argparse.Namespace) -> None:
    """Delete the slice and its disks."""
    if tpu.dry_run or tpu.resource().state != "ABSENT":
        tpu.delete()
    else:
        raise ValueError(f"there is no {tpu.name} in this zone and project")


def _slices(args: argparse.Namespace) -> slices.Slices:
    """The slices that a command is for. If they exist already, the cloud says how many they are."""
    tpu = slices.Slices(args.name, tuple(job.place(args)), args.dry_run, args.slices or 1)
    if args.action in (run, create) or args.dry_run:
        return tpu
    found = tpu.resource()
    if found.state == "ABSENT":  # Nodes that were made by other means have no queued resource.
        return tpu
    if args.slices not in (None, found.count):
        raise ValueError(f"{tpu.name} was created with --slices={found.count}, not {args.slices}")
    return dataclasses.replace(tpu, count=found.count)


def _request(args: argparse.Namespace) -> slices.Request:
    account = [f"--service-account={args.service_account}"] if args.service_account else []
    return slices.Request(args.topology, (*["--spot"] * args.spot, *account, *args.create_flag))


def _workers(text: str) -> str:
    if not re.fullmatch(r"all|[0-9]+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a worker's number nor `all`")
    return text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    commands = parser.add_subparsers(required=True, dest="command")
    actions: list[Callable[..., int | None]] = [run, create, install, start, status, logs, stop, delete]
    for action in actions:
        sub = commands.add_parser(action.__name__, help=action.__doc__, description=action.__doc__, allow_abbrev=False)
        sub.set_defaults(action=action)
        sub.add_argument("name", type=job.name, help="the slice's name")
        job.add_place_flags(sub)
        default = "1" if action in (run, create) else "as many as were created"
        sub.add_argument("--slices", type=job.positive, help=f"how many slices have that name (default: {default})")
        if action in (run, create):
            job.add_topology_flag(sub)
            sub.add_argument("--spot", action="store_true", help="cheaper, and may be preempted")
            sub.add_argument("--service-account", metavar="EMAIL", help="default: Compute Engine's")
            sub.add_argument("--create-flag", action="append", default=[], help="for gcloud: --create-flag=--reserved")
        if action in (run, install):
            job.add_data_flag(sub)
        if action in (run, start):
            job.add_job_flags(sub)
        if action is run:
            sub.add_argument("--retries", type=job.count, default=5, help="after failures, not preemptions (default 5)")
            sub.add_argument("--delete", action="store_true", help="delete the slice when the command is done or fails")
        if action is logs:
            sub.add_argument("--worker", type=_workers, default="all", help="its number in each slice (default: all)")
            sub.add_argument("--lines", type=job.count, default=20, help="start this far from the end (default 20)")
            sub.add_argument("--no-follow", dest="follow", action="store_false", help="print them and return")
        if action is stop:
            sub.add_argument("--kill", action="store_true", help="end it at once, without a save")
    return parser


def main(argv: Sequence[str]) -> int:
    def launch() -> int | None:
        args = job.parse(_parser(), argv)
        return args.action(_slices(args), args)

    return job.exit_status(launch)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
