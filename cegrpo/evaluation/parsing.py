"""Tells a damaged file from a bug."""

import contextlib
from collections.abc import Iterator

from cegrpo.runtime.errors import DataError, UserError


@contextlib.contextmanager
def parsing(what: object) -> Iterator[None]:
    """Put it around code that only takes stored JSON apart. A missing key or a wrong type is then the file's fault."""
    try:
        yield
    except UserError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
        raise DataError(f"{what} is damaged: {type(error).__name__}: {error}") from error
