"""The cluster file, which says where the workers are and how to reach them."""

from __future__ import annotations

import os
import tomllib
from pathlib import Path
from typing import Any, TypeVar

from moose_py.client.remote import GrpcMooseRuntime
from moose_py.compiler.target import Target
from moose_runtime.errors import ConfigurationError, MooseError

FORMAT_VERSION = 1

Connected = TypeVar("Connected", bound=GrpcMooseRuntime)

_FIELDS: dict[str, tuple[type, str]] = {
    "version": (int, "a number"),
    "client": (str, "a string"),
    "certs": (str, "a string"),
    "insecure": (bool, "true or false"),
    "workers": (dict, "a table"),
}


def _read(path: Path) -> dict[str, Any]:
    try:
        fields = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise ConfigurationError(f"{error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigurationError("It is not UTF-8 text.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigurationError(f"It is not TOML: {error}.") from None
    if fields.get("version") != FORMAT_VERSION:
        raise ConfigurationError(f"This release reads files that start with `version = {FORMAT_VERSION}`.")
    for name, value in fields.items():
        if name not in _FIELDS:
            raise ConfigurationError(f"`{name}` is not one of {', '.join(_FIELDS)}.")
        if not isinstance(value, _FIELDS[name][0]):
            raise ConfigurationError(f"`{name}` must be {_FIELDS[name][1]}.")
    if not fields.get("workers"):
        raise ConfigurationError('It needs a [workers] table, with lines such as alice = "10.0.0.1:50000".')
    return fields


def connect_as(cls: type[Connected], path: str | os.PathLike[str], target: Target | None) -> Connected:
    try:
        fields = _read(Path(path))
        return cls(
            fields["workers"],
            local=fields.get("client"),
            certs=Path(path).parent / fields["certs"] if "certs" in fields else None,
            insecure=fields.get("insecure", False),
            target=target,
        )
    except MooseError as error:
        raise ConfigurationError(f"{path}: {error.message}") from None


def connect(path: str | os.PathLike[str], *, target: Target | None = None) -> GrpcMooseRuntime:
    """A runtime for the workers in a cluster file, without the cost of importing what deployed models need."""
    return connect_as(GrpcMooseRuntime, path, target)
