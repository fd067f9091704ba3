"""What all commands share."""

import argparse
from collections.abc import Callable
from typing import Any

Output = tuple[Any, str]  # For --json, and for people.
Handler = Callable[[argparse.Namespace], Output]
Commands = Any  # What `add_subparsers` returns, whose class argparse keeps private.


def add_command(commands: Commands, name: str, summary: str, handler: Handler) -> argparse.ArgumentParser:
    """A handler imports what it needs, so that `--help` and a bad flag never wait for JAX.

    One whose result is a failure still returns it, and sets `args.status`, which is the exit status.
    """
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    parser.set_defaults(handler=handler, status=0)
    return parser
