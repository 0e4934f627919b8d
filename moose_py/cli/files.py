"""The files that commands read arrays from, and write results to."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from moose_runtime.errors import InputError
from moose_runtime.storage.files import read_npy, replacing
from moose_runtime.storage.tables import read_table, write_table
from moose_runtime.values import Array


def read_array(path: Path) -> Array:
    try:
        return read_npy(path) if path.suffix.lower() == ".npy" else read_table(path).numbers()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None


def check_destination(path: Path | None, *inputs: Path | None) -> None:
    if path is None:
        return
    if path.suffix.lower() != ".csv":
        raise InputError(f"The output is CSV, so {path.name} must end in .csv.")
    if not path.parent.is_dir():
        raise InputError(f"The folder {path.parent} does not exist.")
    if path.exists() and any(each and each.exists() and path.samefile(each) for each in inputs):
        raise InputError(f"{path} is one of the inputs, and would be lost.")


def write_results(path: Path | None, outputs: Mapping[str, Array]) -> None:
    """A row for each row of the outputs, to standard output if there is no path."""
    arrays = {name: np.atleast_1d(value) for name, value in outputs.items()}
    if len({len(value) for value in arrays.values()}) != 1:
        raise InputError("The outputs differ in their number of rows, so they make no table. Use `predict` in Python.")
    columns: dict[str, Array] = {}
    for name, value in arrays.items():
        flat = value.reshape(len(value), math.prod(value.shape[1:]))
        flat = flat.astype(str).astype(float) if flat.dtype == np.float32 else flat  # the shortest digits
        for index, column in enumerate(flat.T):
            heading = name if flat.shape[1] == 1 else f"{name}_{index}"
            while heading in columns:
                heading += "_"
            columns[heading] = column
    if path is None:
        write_table(sys.stdout.buffer, columns)
        return
    try:
        with replacing(path) as file:
            write_table(file, columns)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None
