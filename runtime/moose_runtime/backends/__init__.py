"""The back ends, each of which runs a physical graph in its own way and gives the same bits.

`interface` says what a back end must do. `reference` calls one kernel for each instruction, and tests compare the
others with it. `cpu`, the default, fuses elementwise instructions. `xla` also hands large products to JAX.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from moose_runtime.backends.cpu.backend import CpuBackend
from moose_runtime.backends.interface import Backend

_default: Backend = CpuBackend()


def default() -> Backend:
    """Return the back end of this process, which plans for every executor that was not given one."""
    return _default


def use(backend: Backend) -> None:
    """Make `backend` the default of this process. Plans that are already made stay as they are."""
    global _default
    _default = backend


@contextmanager
def using(backend: Backend) -> Iterator[None]:
    """Make `backend` the default, for all threads, until the block ends."""
    previous = _default
    use(backend)
    try:
        yield
    finally:
        use(previous)
