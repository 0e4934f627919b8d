"""Secure multi-party dataflow. The public names are in `moose_py.api`, which loads on first use."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from moose_py import compat
from moose_runtime import __version__ as __version__

if TYPE_CHECKING:
    from moose_py.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    if name in compat.MODULES:
        if name != "computation":  # which is also the decorator
            return compat.module(name)
    elif name.isidentifier() and find_spec(f"moose_py.{name}"):
        return import_module(f"moose_py.{name}")
    if name == "__all__" or not name.startswith("_"):
        api = import_module("moose_py.api")
        if name == "__all__" or name in api.__all__:
            return globals().setdefault(name, getattr(api, name))
    raise AttributeError(f"module 'moose_py' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__getattr__("__all__"), "__version__"])
