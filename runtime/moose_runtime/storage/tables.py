"""CSV files as people and spreadsheets save them. What is ambiguous is refused, not guessed."""

from __future__ import annotations

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from moose_runtime.errors import InputError
from moose_runtime.values import Array

_NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE | re.ASCII)
_INTEGER = re.compile(r"[-+]?\d{1,20}", re.ASCII)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}", re.ASCII)
_NOT_A_NAME = re.compile(r"|#?n/?a|#\w+[!?]|null|none|true|false|[-?.\d]+", re.IGNORECASE)
_SPELLINGS = {**dict.fromkeys(("", "na", "n/a", "#n/a", "null"), "nan"), "true": "1", "false": "0"}
_SAMPLE_ROWS = 200


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    source: str
    delimiter: str
    names: list[str] | None
    rows: list[Row]

    def _chosen(self, columns: Sequence[str] | None) -> list[int]:
        """The named columns, or all but an unnamed first one, which is a data frame's index."""
        if columns is not None:
            return [self.position(name) for name in columns]
        if self.names is not None:
            return [index for index, name in enumerate(self.names) if name or index]
        return list(range(len(self.rows[0].cells)))

    def texts(self, columns: Sequence[str] | None = None) -> Array:
        chosen = self._chosen(columns)
        return np.array([[row.cells[index] for index in chosen] for row in self.rows], object)

    def numbers(self, columns: Sequence[str] | None = None, missing: bool = False) -> Array:
        """A 2-D array. With `missing`, a cell that is empty or says NA is NaN, and True and False are 1 and 0."""
        chosen = self._chosen(columns)
        cells = [row.cells[index] for row in self.rows for index in chosen]
        cells = [_SPELLINGS.get(cell.casefold(), cell) for cell in cells] if missing else cells

        def refuse(position: int, reason: str) -> InputError:
            row, index = self.rows[position // len(chosen)], chosen[position % len(chosen)]
            column = repr(self.names[index]) if self.names else index + 1
            return InputError(f"{self.source}, line {row.line}, column {column}: {cells[position][:40]!r} {reason}.")

        for position, cell in enumerate(cells):
            if not _NUMBER.fullmatch(cell):
                raise refuse(position, "is not a plain number" if cell else "is empty, and a number is needed")
        dotted = [position for position, cell in enumerate(cells) if "." in cell] if self.delimiter == ";" else []
        if dotted and all(_THOUSANDS.fullmatch(cells[position].replace(".", ",")) for position in dotted):
            raise refuse(dotted[0], "may have a thousands separator; save the file without those")
        if commas := [position for position, cell in enumerate(cells) if "," in cell]:
            grouped = self.delimiter != ";" and all(_THOUSANDS.fullmatch(cells[position]) for position in commas)
            if grouped or any("." in cell for cell in cells):
                raise refuse(commas[0], "may have a thousands separator; save the file without those")
            cells = [cell.replace(",", ".") for cell in cells]
        return _parsed(cells).reshape(len(self.rows), len(chosen))

    def position(self, name: str) -> int:
        if self.names is None:
            raise InputError(f"{self.source} has no header, so it has no column {name!r}.")
        matches = [index for index, own in enumerate(self.names) if own == name]
        matches = matches or [index for index, own in enumerate(self.names) if own.casefold() == name.casefold()]
        if len(matches) != 1:
            raise InputError(f"{self.source} has {len(matches) or 'no'} columns named {name!r}.")
        return matches[0]


def _parsed(cells: list[str]) -> Array:
    if all(map(_INTEGER.fullmatch, cells)):
        for dtype in (np.int64, np.uint64):
            with suppress(OverflowError):
                return np.array(list(map(int, cells)), dtype)
    return np.array(cells, np.float64)


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return data.decode("utf-32")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    if b"\0" in data[:2]:
        return data.decode("utf-16-le" if data[0] else "utf-16-be")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252")


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for record in reader:
        yield Row(reader.line_num, [cell.strip().replace("\N{MINUS SIGN}", "-") for cell in record])


def _delimiter(text: str) -> str:
    """The comma comes last, since it may be the decimal mark."""
    for candidate in ";\t|":
        sample = list(islice((row for row in _rows(text, candidate) if any(row.cells)), _SAMPLE_ROWS))
        if sample and all(len(row.cells) > 1 for row in sample[len(sample) // 2 :]):
            return candidate
    return ","


def _filled(row: Row) -> int:
    """The row's width, without the empty cells at its end."""
    return max(index for index, cell in enumerate(row.cells) if cell) + 1


def _has_number(row: Row) -> bool:
    return any(_NUMBER.fullmatch(cell) for cell in row.cells)


def _split(source: str, rows: list[Row]) -> tuple[Row | None, list[Row], int]:
    """The header, the data and the width. Above the first number may stand titles, of one cell, and then a header."""
    first = next((index for index, row in enumerate(rows) if _has_number(row)), None)
    if first is None:
        raise InputError(f"{source} has no rows of numbers separated by commas, semicolons or tabs.")
    width = Counter(map(_filled, rows[first:])).most_common(1)[0][0]
    top = next((index for index in range(first) if _filled(rows[index]) >= min(width, 2)), first)
    head = rows[top].cells[: _filled(rows[top])]
    if top < first and not all(map(_NOT_A_NAME.fullmatch, head)):
        return rows[top], rows[top + 1 :], len(head)
    if (numbers := head if head[0] else head[1:]) == list(map(str, range(len(numbers)))):  # as pandas names columns
        raise InputError(f"{source}: line {rows[top].line} may be a header or data; name the columns in words.")
    return None, rows[top:], width


def read_table(path: Path) -> Table:
    try:
        text = _decode(path.read_bytes()).rstrip("\x1a")
        if "\0" in text:
            raise csv.Error
        delimiter = _delimiter(text)
        lines = list(_rows(text, delimiter))
    except (UnicodeDecodeError, csv.Error):
        raise InputError(f"{path.name} is not a CSV file; save it as CSV in UTF-8.") from None

    header, rows, width = _split(path.name, [row for row in lines if any(row.cells)])
    start = (header or rows[0]).line
    for row in lines:  # skipping a row of missing values would shift every result after it
        if start < row.line < rows[-1].line and not any(row.cells) and max(len(row.cells), 1) >= width:
            raise InputError(f"{path.name}, line {row.line}: the row is empty. Fill it in, or delete it.")
    for row in rows:
        if len(row.cells) < width or _filled(row) > width:
            expected = f"the header on line {header.line} has" if header else "most lines have"
            raise InputError(f"{path.name}, line {row.line}: there are {_filled(row)} cells, but {expected} {width}.")
        del row.cells[width:]
    return Table(path.name, delimiter, header.cells[:width] if header else None, rows)


def _inert(value: object) -> object:
    """Keep a spreadsheet from reading text as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def write_table(file: BinaryIO, columns: Mapping[str, Array]) -> None:
    writer = csv.writer(codecs.getwriter("utf-8")(file))
    writer.writerow(map(_inert, columns))
    writer.writerows(map(_inert, row) for row in zip(*(column.tolist() for column in columns.values()), strict=True))
