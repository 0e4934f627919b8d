"""Turns a failure to read or write one of the user's files into an `InputError` that names the file."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from moose_runtime.errors import InputError


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report an `OSError` in the block as a failure to read this file."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None


@contextmanager
def writing(destination: Path | str) -> Iterator[None]:
    """Report an `OSError` in the block as a failure to write there. A pipe that its reader has closed is no fault."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"{destination} cannot be written: {error.strerror}.") from None
