"""The runtime on which calling a computation evaluates it."""

from __future__ import annotations

from typing import Any

_runtime: Any = None


def get_current_runtime() -> Any:
    return _runtime


def set_current_runtime(runtime: Any) -> None:
    global _runtime
    _runtime = runtime
