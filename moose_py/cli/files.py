"""The files that commands read arrays from, and write results to."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from shutil import copyfileobj
from tempfile import SpooledTemporaryFile
from typing import Any, NamedTuple

import numpy as np

from moose_py.cli.workers import say
from moose_py.deployment.dry_runs import rows_in
from moose_py.frontends.onnx import Model, Port
from moose_py.frontends.onnx.client import ClientSide
from moose_py.predictors.categories import check_codes
from moose_py.predictors.columns import NamedRows, as_columns, check_column_count, match_names, warn_of_unchecked_names
from moose_runtime.durable import replacing
from moose_runtime.errors import InputError, MooseError
from moose_runtime.storage.files import map_npy, read_npy, read_npz
from moose_runtime.storage.tables import CELLS_AT_ONCE, Table, joined, read_tables, write_table
from moose_runtime.values import Array

Taker = Model | ClientSide  # which names the inputs


def _say_how_it_is_read(table: Table) -> None:
    if len(table.sheet.titles) > 1:
        first, *others = map(repr, table.sheet.titles)
        say(f"Warning: only the sheet {first} of {table.source} is read, and not {', '.join(others)}.")
    if table.names is None:
        say(f"{table.source} has no header of words, so {table.sheet.unit} {table.rows[0].line} is read as data.")


def read_array(path: Path, last_row_is_data: bool = False) -> Array:
    """Read a .npy file, or a table of numbers as a matrix."""
    try:
        if path.suffix.lower() == ".npy":
            return read_npy(path)
        pieces: list[Array] = []
        for table in read_tables(path, CELLS_AT_ONCE, last_row_is_data=last_row_is_data):
            if not pieces:
                _say_how_it_is_read(table)
            pieces.append(table.numbers())
        return joined(pieces)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None


def _words(table: Table, names: Sequence[str] | None, model: Taker) -> Array:
    """Exporters write a missing category as "nan", and a file has an empty cell for it."""
    words = table.texts(names)
    values = [value for step in model.steps for value in step.attributes.values()]
    knows_empty = any(
        value == "" if isinstance(value, str) else isinstance(value, list) and "" in value for value in values
    )
    return words if knows_empty else np.where(words == "", "nan", words)


def _values(table: Table, names: Sequence[str] | None, port: Port, model: Taker) -> Array:
    if port.dtype == object:
        return _words(table, names, model)
    return table.numbers(names, missing=True, whole=np.dtype(port.dtype).kind != "f")


def _named(rows: Array, names: Sequence[str] | None) -> NamedRows:
    named = rows.view(NamedRows)
    named.names = names
    return named


def _check_categoricals(table: Table, names: Sequence[str], model: Taker) -> None:
    """Check the columns that were a pandas `Categorical`. Parquet keeps their values, and not all their categories."""
    if isinstance(model, ClientSide):
        check_codes(model, {position: name for position, name in enumerate(names) if name in table.sheet.categoricals})


def _from_table(table: Table, model: Taker, columns: Sequence[str] | None, carried: str | None) -> Any:
    ports, columns = model.inputs, columns or (model.columns if table.names else None)
    if len(ports) == 1:
        known = bool(columns)
        if carried and not columns:
            skipped = table.position(carried)
            columns = [name for index, name in enumerate(table.names or ()) if index != skipped and (name or index)]
        names = match_names(columns, table.names) if columns and table.names else columns
        header = table.names and [name for index, name in enumerate(table.names) if name or index]
        if header and not known:
            check_column_count(ports[0], names or header, "--id {name}", "--columns")
        _check_categoricals(table, names or header or (), model)
        return _named(_values(table, names, ports[0], model), names or header)
    if table.names is None or len(columns or ports) != len(ports):
        raise InputError(f"The model takes {len(ports)} named columns: {', '.join(port.name for port in ports)}.")
    names = match_names(columns or [port.name for port in ports], table.names)
    _check_categoricals(table, names, model)
    return {port.name: _values(table, [name], port, model) for port, name in zip(ports, names, strict=True)}


class Piece(NamedTuple):
    x: Any  # as `predict` takes it
    carried: dict[str, Array]  # the column to copy to the output, if any
    done: float  # the fraction of the file that has been read


def _array_pieces(path: Path, most_values: int | None, multiple: int) -> Iterator[Piece]:
    shape = map_npy(path).shape
    if not (most_values and shape and math.prod(shape)):
        yield Piece(read_npy(path), {}, 1)
        return
    count = multiple << max((most_values // math.prod(shape[1:]) // multiple).bit_length() - 1, 0)
    for start in range(0, shape[0], count):  # mapped anew, so that what has been read leaves memory
        yield Piece(np.array(map_npy(path)[start : start + count]), {}, min((start + count) / shape[0], 1))


def _archive_piece(path: Path, model: Taker, columns: Sequence[str] | None, carried: str | None) -> Piece:
    """It has an array for each input, or one for each column."""
    arrays, ports = read_npz(path), model.inputs
    ids = {carried: arrays[match_names([carried], list(arrays))[0]]} if carried else {}
    rest = [name for name in arrays if not any(arrays[name] is each for each in ids.values())]
    if len(ports) > 1:
        if len(wanted := columns or model.columns or [port.name for port in ports]) != len(ports):
            raise InputError(f"The model takes {len(ports)} named arrays: {', '.join(port.name for port in ports)}.")
        names = match_names(wanted, list(arrays))
        return Piece({port.name: arrays[name] for port, name in zip(ports, names, strict=True)}, ids, 1)
    if not columns and (len(rest) == 1 or ports[0].name in rest):
        return Piece(arrays[ports[0].name if ports[0].name in rest else rest[0]], ids, 1)
    names = match_names(known, list(arrays)) if (known := columns or model.columns) else rest
    shapes = {arrays[name].shape for name in names}
    if len(shapes) != 1 or not (shape := shapes.pop()) or shape[1:] not in ((), (1,)):
        raise InputError(f"{path.name} needs one array, or one for each column, all of the same length.")
    if not known:
        check_column_count(ports[0], names, "--id {name}", "--columns")
        warn_of_unchecked_names(path.name, names, "--columns")
    return Piece(_named(np.column_stack([arrays[name] for name in names]), names), ids, 1)


def _tables(
    path: Path, model: Taker, columns: Sequence[str] | None, most_values: int | None, last_row_is_data: bool
) -> Iterator[Table]:
    wanted = columns or model.columns or [port.name for port in model.inputs]

    def is_header(cells: list[str]) -> bool:
        with suppress(InputError):
            return bool(match_names(wanted, cells))
        return False

    return read_tables(path, most_values, is_header, model.inputs[0].fixed_rows or 1, last_row_is_data=last_row_is_data)


def _table_pieces(
    path: Path,
    model: Taker,
    columns: Sequence[str] | None,
    carried: str | None,
    most_values: int | None,
    last_row_is_data: bool,
) -> Iterator[Piece]:
    for number, table in enumerate(_tables(path, model, columns, most_values, last_row_is_data)):
        if not number:
            _say_how_it_is_read(table)
        ids = {carried: table.texts([carried])} if carried else {}
        x = _from_table(table, model, columns, carried)
        if table.names and not (number or columns or model.columns) and len(model.inputs) == 1:
            warn_of_unchecked_names(path.name, x.names, "--columns")
        yield Piece(x, ids, 1 if table.is_last else min(table.done, 0.999))


def read_pieces(
    path: Path,
    model: Taker,
    columns: Sequence[str] | None,
    carried: str | None,
    most_values: int | None,
    last_row_is_data: bool = False,
) -> Iterator[Piece]:
    if (suffix := path.suffix.lower()) == ".npy" and (columns or carried):
        raise InputError(f"{path.name} has no named columns.")
    try:
        if suffix == ".npz":
            yield _archive_piece(path, model, columns, carried)
        elif suffix == ".npy":
            yield from _array_pieces(path, most_values, model.inputs[0].fixed_rows or 1)
        else:
            yield from _table_pieces(path, model, columns, carried, most_values, last_row_is_data)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None


def count_rows(path: Path, model: Taker, columns: Sequence[str] | None, last_row_is_data: bool) -> int | None:
    """Count a file's rows, whether or not the model takes its columns. Return None if that cannot be done."""
    with suppress(MooseError, OSError):
        if (suffix := path.suffix.lower()) in (".npy", ".npz"):
            return rows_in(map_npy(path) if suffix == ".npy" else read_npz(path))
        return sum(len(table.rows) for table in _tables(path, model, columns, CELLS_AT_ONCE, last_row_is_data))
    return None


def as_one(pieces: Iterable[Piece]) -> Piece:
    first, *rest = pieces = list(pieces)
    if not rest:
        return first
    ids = {name: joined([piece.carried[name] for piece in pieces]) for name in first.carried}
    if isinstance(first.x, dict):
        return Piece({name: joined([piece.x[name] for piece in pieces]) for name in first.x}, ids, 1)
    return Piece(_named(joined([piece.x for piece in pieces]), getattr(first.x, "names", None)), ids, 1)


def read_inputs(
    path: Path, model: Taker, columns: Sequence[str] | None, carried: str | None, last_row_is_data: bool = False
) -> tuple[Any, dict[str, Array]]:
    """All that `predict` takes, and the column to carry through, if any."""
    piece = as_one(read_pieces(path, model, columns, carried, CELLS_AT_ONCE, last_row_is_data))
    return piece.x, piece.carried


def check_destination(path: Path | None, *inputs: Path | None) -> None:
    if path is None:
        return
    if path.suffix.lower() != ".csv":
        raise InputError(f"The output is CSV, so {path.name} must end in .csv.")
    if not path.parent.is_dir():
        raise InputError(f"The folder {path.parent} does not exist.")
    if path.exists() and any(each and each.exists() and path.samefile(each) for each in inputs):
        raise InputError(f"{path} is one of the inputs, and would be lost.")


def _columns(outputs: Mapping[str, Array], carried: Mapping[str, Array]) -> dict[str, Array]:
    arrays = [(name, np.atleast_1d(value)) for name, value in (*carried.items(), *outputs.items())]
    if len({len(value) for _, value in arrays}) != 1:
        raise InputError("The outputs differ in their number of rows, so they make no table. Use `predict` in Python.")
    # A float32 is written with its shortest digits.
    return as_columns((name, x.astype(str).astype(float) if x.dtype == np.float32 else x) for name, x in arrays)


@contextmanager
def _destination(path: Path | None) -> Iterator[Any]:
    """A file, or standard output, that gets all that is written or nothing."""
    try:
        with replacing(path) if path else SpooledTemporaryFile(1 << 22) as file:
            yield file
            if not path:
                file.seek(0)
                copyfileobj(file, sys.stdout.buffer)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"{path or 'The output'} cannot be written: {error.strerror}.") from None


def write_pieces(path: Path | None, pieces: Iterable[tuple[Mapping[str, Array], Mapping[str, Array]]]) -> int:
    """A row for each row of each piece's outputs and carried columns. Returns how many."""
    count = 0
    with _destination(path) as file:
        for number, piece in enumerate(pieces):
            write_table(file, columns := _columns(*piece), header=not number)
            count += len(next(iter(columns.values()), ()))
    return count


def write_results(path: Path | None, outputs: Mapping[str, Array], carried: Mapping[str, Array]) -> int:
    return write_pieces(path, [(outputs, carried)])
