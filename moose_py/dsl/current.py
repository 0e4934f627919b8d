"""The default runtime is the one on which calling a computation evaluates it."""

from __future__ import annotations

from typing import Any

_runtime: Any = None


def get_current_runtime() -> Any:
    """Return the runtime on which calling a computation evaluates it, or None if there is none.

    Example:
        >>> with pm.LocalMooseRuntime(["alice"]) as runtime:
        ...     runtime.set_default()
        ...     pm.get_current_runtime() is runtime
        True
    """
    return _runtime


def set_current_runtime(runtime: Any) -> None:
    """Set the runtime on which calling a computation evaluates it, for the whole process.

    Args:
        runtime: A runtime, or None for none.

    Example:
        >>> @pm.computation
        ... def echo(x: pm.Argument(pm.host_placement("alice"), pm.int64)):
        ...     return x
        >>> pm.set_current_runtime(pm.LocalMooseRuntime(["alice"]))
        >>> echo(7)
        {'output_0': array(7)}
        >>> pm.set_current_runtime(None)
    """
    global _runtime
    _runtime = runtime
