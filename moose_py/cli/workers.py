"""Commands talk to the terminal, and reach the workers that they run on, through these functions."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from moose_py.client.processes import LocalWorkers
from moose_runtime.errors import RefusedError

if TYPE_CHECKING:
    from moose_py.client.dry_runs import DryRun
    from moose_py.client.remote import GrpcMooseRuntime


def say(message: str) -> None:
    """Print a message to standard error, where it does not mix with a command's results."""
    print(message, file=sys.stderr, flush=True)


def confirmed(question: str) -> bool:
    """Ask the operator a question, and say whether the answer is yes."""
    if not sys.stdin.isatty():
        raise RefusedError("There is no terminal to ask at. Read the above, and then add --yes.")
    return input(f"{question} [y/N] ").strip().lower() in ("y", "yes")


def report(dry_run: DryRun) -> None:
    """Print what a dry run found, and exit with status 1 if the run would be stopped."""
    print(dry_run)
    if not dry_run.passed:
        sys.exit(1)


def print_rows(rows: Sequence[Sequence[str]]) -> None:
    """Print a table with its columns aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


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


def in_bytes(count: int) -> str:
    """Return a number of bytes as people read it, such as "1.5 MB"."""
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} bytes"
