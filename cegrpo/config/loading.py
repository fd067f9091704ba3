"""Finds a config by name or path, and applies flags to it."""

import copy
import difflib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import flags
from ml_collections import ConfigDict, config_flags

from cegrpo.config.keys import KEYS, defaults
from cegrpo.config.scoping import scope
from cegrpo.runtime import seams
from cegrpo.runtime.errors import ConfigError


def presets() -> dict[str, Path]:
    package = Path(__file__).resolve().parents[1]
    packaged = package / "presets"  # Where a wheel keeps a checkout's configs.
    folder = packaged if packaged.is_dir() else package.parent / "configs"
    return {file.stem: file for file in sorted(folder.glob("[!_]*.py"))}


def load_config(name: str) -> ConfigDict:
    """A preset, or a Python file's `get_config()` over the defaults. `NAME:TEXT` calls `get_config(TEXT)`."""
    given = call_in_file(name, "get_config")
    if not isinstance(given, ConfigDict | Mapping):
        raise ConfigError(f"get_config() in {name} must return a config, not {given!r}")
    return scope(from_dict(given)) if name.partition(":")[0] in presets() else from_dict(given)


def from_saved(saved: Mapping[str, Any]) -> ConfigDict:
    """A run's config.json. Its limits cover no other test rows, and those for the playground no other data."""
    return scope(from_dict(saved), of_a_run=True)


def call_in_file(name: str, function: str, optional: bool = False) -> Any:
    """What a function of a preset or a config file returns, with a generator made a list."""
    preset, has_argument, argument = name.partition(":")
    if preset in presets():
        file = presets()[preset]
    else:
        place, has_argument, argument = name.partition(".py:")
        file = Path(f"{place}.py" if has_argument else name).expanduser()
    if file.suffix != ".py" or not file.is_file():
        raise ConfigError(f"{name!r} is neither a Python file nor one of the presets: {', '.join(presets())}")
    found: Any = getattr(seams.import_file(file), function, None)
    if found is None and optional:
        return None
    arguments = [argument] if has_argument and function == "get_config" else []
    if not seams.takes(found, *arguments):
        raise ConfigError(f"{file} must define {function}({'text' if arguments else ''})")
    given = found(*arguments)
    return list(given) if isinstance(given, Iterator) else given


def from_dict(given: Mapping[str, Any] | ConfigDict) -> ConfigDict:
    """The defaults, updated from nested mappings. A whole config is copied as it is, with its lazy values."""
    config = updated(defaults(), given)
    if isinstance(given, ConfigDict) and given.is_locked and flatten(given) == flatten(config):
        return copy.deepcopy(given)
    return config


def updated(config: ConfigDict, changes: Mapping[str, Any] | ConfigDict) -> ConfigDict:
    """A copy with these changes, whose keys may be nested or dotted."""
    config = copy.deepcopy(config)
    for key, value in flatten(changes).items():
        _check_key(key)
        try:
            config.update_from_flattened_dict({key: tuple(value) if isinstance(value, list) else value})
        except TypeError as error:
            raise ConfigError(f"{key} cannot be {value!r}: {error}") from error
    return config


def apply_flags(config: ConfigDict, arguments: Sequence[str]) -> ConfigDict:
    """Applies flags such as `--config.rl.steps=100`, as ml_collections reads them. `None` unsets a key."""
    values, argv = flags.FlagValues(), ["cegrpo"]
    for argument in arguments:
        key, _, value = argument.partition(".")[2].partition("=")
        if argument.startswith(("--config.", "--noconfig.")):
            _check_key(key)
        if argument.startswith("--config.") and value == "None":
            config.update_from_flattened_dict({key: None})
        else:
            argv.append(argument)
    holder = config_flags.DEFINE_config_dict("config", config, flag_values=values, sys_argv=argv)
    try:
        _, *unread = values(argv)
    except flags.Error as error:
        raise ConfigError(str(error)) from error
    if unread:
        raise ConfigError(f"Unexpected argument {unread[0]!r}: write flags as --config.KEY=VALUE")
    return holder.value


def with_absolute_paths(config: ConfigDict) -> ConfigDict:
    """A copy in which each path that exists is absolute, so that a run resumes from any directory."""
    from cegrpo.data import (
        mixtures,
        sources,  # They bring Pillow and the readers, which few imports need.
    )

    def absolute(text: str) -> str:
        path = Path(text).expanduser()
        return str(path.resolve()) if text and text != "playground" and path.exists() else text

    config = from_dict(config)
    config.model.source = absolute(config.model.source)
    for key in ("root", "theorems"):
        config.data[key] = absolute(config.data[key])
    for key in ("sft", "rl", "validation", "test"):
        config.data[key] = config.data[key] and sources.absolute(config.data[key])
    mixtures.pin(config.data)
    for key, value in flatten(config).items():
        if KEYS[key].bound.names_code:
            config.update_from_flattened_dict({key: seams.absolute(value)})
    return config


def flatten(config: Mapping[str, Any] | ConfigDict, prefix: str = "") -> dict[str, Any]:
    """Values by their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        nested = isinstance(value, ConfigDict | Mapping)
        flat |= flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def _check_key(key: str) -> None:
    if key not in KEYS:
        hint = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(key, KEYS, 1))
        raise ConfigError(f"There is no config key {key}.{hint}")
