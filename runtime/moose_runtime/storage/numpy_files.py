"""This module reads .npy and .npz files, and never unpickles what is in them."""

from __future__ import annotations

import io
import zlib
from pathlib import Path
from tokenize import TokenError
from zipfile import BadZipFile

import numpy as np

from moose_runtime.errors import InputError
from moose_runtime.values import Array

# What NumPy and zipfile raise for a file that is damaged or of another kind.
_NPY_ERRORS = (ValueError, SyntaxError, TokenError, OverflowError)
_NPZ_ERRORS = (*_NPY_ERRORS, EOFError, OSError, MemoryError, RuntimeError, BadZipFile, zlib.error)


def read_npy(path: Path) -> Array:
    """Read a .npy file into memory."""
    return np.array(map_npy(path))


def map_npy(path: Path) -> Array:
    """Return a read-only array that is mapped from a .npy file."""
    try:
        # Mapping refuses pickles, and compares the header's size with the file's before it allocates.
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except _NPY_ERRORS:
        raise InputError(f"{path.name} is not a complete .npy file of numbers.") from None


def read_npz(path: Path) -> dict[str, Array]:
    """Read all the arrays of a .npz file, by name."""
    data = path.read_bytes()
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False) as archive:
            return {name: np.asarray(archive[name]) for name in archive}
    except _NPZ_ERRORS:
        raise InputError(f"{path.name} is not a complete .npz file of arrays.") from None
