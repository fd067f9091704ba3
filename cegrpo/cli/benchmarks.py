"""`cegrpo eval` on benchmarks, and the commands that read its results."""

import argparse
from typing import TYPE_CHECKING

from cegrpo.cli.command import Commands, Output

if TYPE_CHECKING:
    from cegrpo.pipeline import Run


def add(commands: Commands) -> None:
    pass


def add_eval_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--benchmark", action="append")


def evaluate(args: argparse.Namespace, run: "Run") -> Output:
    raise NotImplementedError
