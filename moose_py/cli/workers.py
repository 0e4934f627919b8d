"""Loads the kernels, and reaches the workers on which a command runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from moose_py.cli.terminal import say
from moose_py.client.processes import LocalWorkers

if TYPE_CHECKING:
    from moose_py.client.remote import GrpcMooseRuntime


def compile_kernels() -> None:
    """Load the kernels, and tell the user if they must be compiled first."""
    from moose_runtime import kernels

    kernels.load(lambda: say("Compiling the kernels for this machine. This happens once, and takes a while."))


@contextmanager
def workers(cluster: Path | None) -> Iterator[Callable[[], GrpcMooseRuntime]]:
    """Yield a function that connects to the cluster, or else to three local workers.

    Local workers start at once, so the command can do other work before it calls the function.
    """
    with ExitStack() as stack:
        local = None if cluster else stack.enter_context(LocalWorkers())

        def connected() -> GrpcMooseRuntime:
            from moose_py.client.cluster import connect
            from moose_py.client.remote import GrpcMooseRuntime

            compile_kernels()
            return stack.enter_context(GrpcMooseRuntime(local.addresses) if local else connect(cluster or ""))

        yield connected
