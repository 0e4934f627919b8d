"""Reading the TOML files that people write, and noticing when files change."""

from __future__ import annotations

import math
import os
import threading
import time
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from moose_runtime.errors import ConfigurationError, MooseError

FORMAT_VERSION = 1

_MOST_BYTES = 16 << 20
_RETRY_SECONDS = 2

Value = TypeVar("Value")


class SettingKind(NamedTuple):
    description: str
    accepts: Callable[[Any], bool]


TEXT = SettingKind("a string", lambda value: isinstance(value, str) and "\0" not in value)
FLAG = SettingKind("true or false", lambda value: isinstance(value, bool))
COUNT = SettingKind("a whole number, 0 or more", lambda value: type(value) is int and value >= 0)
POSITIVE = SettingKind("a whole number, 1 or more", lambda value: type(value) is int and value > 0)
SECONDS = SettingKind("a number of seconds", lambda value: type(value) in (int, float) and 0 <= value < 1e9)
TABLE = SettingKind("a table", lambda value: isinstance(value, dict))
TEXTS = SettingKind("a list of strings", lambda value: isinstance(value, list) and all(map(TEXT.accepts, value)))


def one_of(*words: str) -> SettingKind:
    return SettingKind(" or ".join(f'"{word}"' for word in words), lambda value: value in words)


def checked(table: Any, kinds: Mapping[str, SettingKind], prefix: str = "") -> dict[str, Any]:
    """A misspelt key is an error, since ignoring it could allow what was meant to be refused."""
    if not isinstance(table, dict):
        raise ConfigurationError(f"`{prefix.rstrip('.')}` must be a table.")
    for name, value in table.items():
        if name not in kinds:
            raise ConfigurationError(f"`{prefix}{name}` is not one of {', '.join(kinds)}.")
        if not kinds[name].accepts(value):
            raise ConfigurationError(f"`{prefix}{name}` must be {kinds[name].description}.")
    return table


@contextmanager
def about(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigurationError(f"{path}: {error.strerror}.") from None
    except MooseError as error:
        raise ConfigurationError(f"{path}: {error.message}") from None


def read_toml(path: Path, kinds: Mapping[str, SettingKind]) -> dict[str, Any]:
    with open(path, "rb") as file:
        if len(data := file.read(_MOST_BYTES + 1)) > _MOST_BYTES:
            raise ConfigurationError(f"It has more than {_MOST_BYTES} bytes.")
    try:
        fields = tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ConfigurationError("It is not UTF-8 text.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigurationError(f"It is not TOML: {error}.") from None
    if fields.pop("version", None) != FORMAT_VERSION:
        raise ConfigurationError(f"This release reads files that start with `version = {FORMAT_VERSION}`.")
    return checked(fields, kinds)


def file_state(path: Path) -> tuple[Any, ...]:
    """Return a value that changes when the file does, or when a link on its path leads to another file."""
    try:
        status = os.stat(path)
    except OSError:
        return (path,)
    return path, status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns


class Reloading(Generic[Value]):
    """A value that is read again whenever one of its files has changed. The first reading must succeed.

    Files that were found faulty are also tried again now and then, since a certificate can become valid as it stands.
    """

    def __init__(
        self,
        paths: Callable[[], Iterable[Path]],
        read: Callable[[], Value],
        instead: Callable[[Value, MooseError], Value],
    ) -> None:
        """`instead` takes the previous value and the error, and gives what to use while the files are faulty."""
        self._paths, self._read, self._instead = paths, read, instead
        self._lock = threading.Lock()
        self._states = list(map(file_state, paths()))
        self._value = read()
        self._retry_at = math.inf

    def __call__(self) -> Value:
        with self._lock:
            if (states := list(map(file_state, self._paths()))) != self._states:
                self._states = states
                try:
                    self._value, self._retry_at = self._read(), math.inf
                except MooseError as error:
                    self._retry_at = time.monotonic() + _RETRY_SECONDS
                    self._value = self._instead(self._value, error)
            elif time.monotonic() > self._retry_at:
                self._retry_at = time.monotonic() + _RETRY_SECONDS
                with suppress(MooseError):  # which `instead` has reported already
                    self._value, self._retry_at = self._read(), math.inf
            return self._value
