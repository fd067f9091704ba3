"""Runs the commands that load no model in the test's own process, which is far quicker than the `cli` fixture."""

import contextlib
import io
import json

from cegrpo.cli.main import main


def printed(*arguments):
    """What a command prints for people."""
    status, output, errors = _run(arguments)
    assert status == 0, errors
    return output


def command(*arguments):
    """What a command prints with --json."""
    return json.loads(printed(*arguments, "--json"))


def refusal(*arguments):
    """The one line with which a command turns down its input."""
    status, _, errors = _run(arguments)
    assert status == 1 and "Traceback" not in errors, errors
    return errors


def _run(arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()) as errors:
        status = main([str(argument) for argument in arguments])
    return status, output.getvalue(), errors.getvalue()
