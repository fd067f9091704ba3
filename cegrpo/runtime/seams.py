"""Finds what a config key names: something built in, `FILE.py:NAME` or `MODULE:NAME`.

An error inside the user's own code is left as it is, so that it shows its traceback.
"""

import functools
import hashlib
import importlib
import inspect
import sys
from collections.abc import Collection, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from cegrpo.runtime.errors import ConfigError


class _Neighbours:
    """Finds the modules beside a user's files. It is asked last, so none hides a library.

    Those folders stay off `sys.path`, which the sandbox's workers inherit.
    """

    def __init__(self) -> None:
        self._folders: list[str] = []

    def add(self, folder: Path) -> None:
        self._folders = [str(folder), *(other for other in self._folders if other != str(folder))]
        if self not in sys.meta_path:
            sys.meta_path.append(self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, self._folders) if path is None else None


_NEIGHBOURS = _Neighbours()


def load(key: str, name: str, built_in: Mapping[str, Any]) -> Any:
    """`name` is the value of the config's `key`."""
    if name in built_in:
        return built_in[name]
    if not is_name(name, built_in):
        raise ConfigError(f"{key} must be {forms(built_in)}, not {name!r}")
    place, _, attribute = name.rpartition(":")
    if place.endswith(".py"):
        file = Path(place).expanduser()
        if not file.is_file():
            raise ConfigError(f"{key}={name} names a file that does not exist")
        module = import_file(file)
    else:
        try:
            module = importlib.import_module(place)
        except ModuleNotFoundError as error:
            if not f"{place}.".startswith(f"{error.name}."):
                raise  # The module is there, and something that it imports is not.
            raise ConfigError(f"{key}={name} names a module that is not installed: try FILE.py:NAME") from None
    try:
        return functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise ConfigError(f"{key}={name}: {place} defines no {attribute}") from None


def load_function(key: str, name: str, built_in: Mapping[str, Any], *parameters: str) -> Any:
    """The same, for what must be a function of these `parameters`."""
    function = load(key, name, built_in)
    if not takes(function, *parameters):
        raise ConfigError(f"{key}={name} must be a function of ({', '.join(parameters)})")
    return function


def takes(function: Any, *parameters: str) -> bool:
    try:
        inspect.signature(function).bind(*parameters)
    except (TypeError, ValueError):
        return False
    return True


def is_name(name: str, built_in: Collection[str]) -> bool:
    """Whether it has one of the three forms. This runs no code."""
    place, _, attribute = name.rpartition(":")
    importable = place.endswith(".py") or all(part.isidentifier() for part in place.split("."))
    return name in built_in or (importable and bool(attribute))


def forms(built_in: Collection[str]) -> str:
    names = ", ".join(filter(None, built_in))
    return f"one of {names}, FILE.py:NAME or MODULE:NAME" if names else "FILE.py:NAME or MODULE:NAME"


def absolute(name: str) -> str:
    """The name with its file's whole path, so that it means the same from any folder."""
    place, _, attribute = name.rpartition(":")
    file = Path(place).expanduser()
    return f"{file.resolve()}:{attribute}" if place.endswith(".py") and file.exists() else name


def import_file(file: Path) -> ModuleType:
    """Runs a Python file, which may import those beside it. It runs again only if it has changed."""
    file = file.resolve()
    source = file.read_bytes()
    name = f"cegrpo_user_{hashlib.sha256(bytes(file) + source).hexdigest()[:16]}"
    if name in sys.modules:
        return sys.modules[name]
    _NEIGHBOURS.add(file.parent)
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    try:
        exec(compile(source, file, "exec"), vars(module))  # Python's cache of bytecode can miss a quick edit.
    except BaseException:
        del sys.modules[name]
        raise
    return module
