"""Reading .npy files, and replacing any file in one step."""

from __future__ import annotations

import io
import os
import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import BinaryIO
from zipfile import BadZipFile

import numpy as np

from moose_runtime.errors import InputError
from moose_runtime.values import Array


def read_npy(path: Path) -> Array:
    return np.array(map_npy(path))


def map_npy(path: Path) -> Array:
    try:
        # Mapping refuses pickles, and compares the header's size with the file's before it allocates.
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except (ValueError, SyntaxError, TokenError, OverflowError):
        raise InputError(f"{path.name} is not a complete .npy file of numbers.") from None


def read_npz(path: Path) -> dict[str, Array]:
    data = path.read_bytes()
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False) as archive:
            return {name: np.asarray(archive[name]) for name in archive}
    except (
        ValueError,
        SyntaxError,
        TokenError,
        OverflowError,
        EOFError,
        OSError,
        MemoryError,
        RuntimeError,
        BadZipFile,
        zlib.error,
    ):
        raise InputError(f"{path.name} is not a complete .npz file of arrays.") from None


def sync(*paths: Path) -> None:
    """Make files, or the entries of folders, outlast a power cut."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole, and vanishes otherwise."""
    draft = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
