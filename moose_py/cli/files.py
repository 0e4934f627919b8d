"""The files that commands read arrays from, and write results to."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from moose_py.cli.workers import say
from moose_py.frontends.onnx import Model
from moose_py.predictors.inputs import match_names
from moose_runtime.errors import InputError
from moose_runtime.storage.files import read_npy, read_npz, replacing
from moose_runtime.storage.tables import Table, read_table, write_table
from moose_runtime.values import Array


def read_array(path: Path) -> Array:
    try:
        return read_npy(path) if path.suffix.lower() == ".npy" else read_table(path).numbers()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None


def _words(table: Table, names: Sequence[str] | None, model: Model) -> Array:
    """Exporters write a missing category as "nan", and a file has an empty cell for it."""
    words = table.texts(names)
    values = [value for step in model.steps for value in step.attributes.values()]
    knows_empty = any(
        value == "" if isinstance(value, str) else isinstance(value, list) and "" in value for value in values
    )
    return words if knows_empty else np.where(words == "", "nan", words)


def _from_table(table: Table, model: Model, columns: Sequence[str] | None, carried: str | None) -> Any:
    ports, columns = model.inputs, columns or (model.columns if table.names else None)
    if len(ports) == 1:
        if carried and not columns:
            skipped = table.position(carried)
            columns = [name for index, name in enumerate(table.names or ()) if index != skipped and (name or index)]
        names = match_names(columns, table.names) if columns and table.names else columns
        return _words(table, names, model) if ports[0].dtype == object else table.numbers(names, missing=True)
    if table.names is None or len(columns or ports) != len(ports):
        raise InputError(f"The model takes {len(ports)} named columns: {', '.join(port.name for port in ports)}.")
    names = match_names(columns or [port.name for port in ports], table.names)
    return {
        port.name: _words(table, [name], model) if port.dtype == object else table.numbers([name], missing=True)
        for port, name in zip(ports, names, strict=True)
    }


def read_inputs(
    path: Path, model: Model, columns: Sequence[str] | None, carried: str | None
) -> tuple[Any, dict[str, Array]]:
    """What `predict` takes, and the column to carry through, if any."""
    if (suffix := path.suffix.lower()) in (".npy", ".npz") and (columns or carried):
        raise InputError(f"{path.name} has no named columns.")
    try:
        if suffix == ".npz":
            arrays = read_npz(path)
            return next(iter(arrays.values())) if len(arrays) == 1 == len(model.inputs) else arrays, {}
        if suffix == ".npy":
            return read_npy(path), {}
        table = read_table(path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    if table.names is None:
        say(f"{path.name} has no header of words, so line {table.rows[0].line} is read as data.")
    return _from_table(table, model, columns, carried), {carried: table.texts([carried])} if carried else {}


def check_destination(path: Path | None, *inputs: Path | None) -> None:
    if path is None:
        return
    if path.suffix.lower() != ".csv":
        raise InputError(f"The output is CSV, so {path.name} must end in .csv.")
    if not path.parent.is_dir():
        raise InputError(f"The folder {path.parent} does not exist.")
    if path.exists() and any(each and each.exists() and path.samefile(each) for each in inputs):
        raise InputError(f"{path} is one of the inputs, and would be lost.")


def write_results(path: Path | None, outputs: Mapping[str, Array], carried: Mapping[str, Array]) -> int:
    """A row for each row of the outputs, to standard output if there is no path. Returns how many."""
    arrays = [(name, np.atleast_1d(value)) for name, value in (*carried.items(), *outputs.items())]
    if len(counts := {len(value) for _, value in arrays}) != 1:
        raise InputError("The outputs differ in their number of rows, so they make no table. Use `predict` in Python.")
    columns: dict[str, Array] = {}
    for name, value in arrays:
        flat = value.reshape(len(value), math.prod(value.shape[1:]))
        flat = flat.astype(str).astype(float) if flat.dtype == np.float32 else flat  # the shortest digits
        for index, column in enumerate(flat.T):
            heading = name if flat.shape[1] == 1 else f"{name}_{index}"
            while heading in columns:
                heading += "_"
            columns[heading] = column
    if path is None:
        write_table(sys.stdout.buffer, columns)
        return counts.pop()
    try:
        with replacing(path) as file:
            write_table(file, columns)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None
    return counts.pop()
