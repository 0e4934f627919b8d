"""CSV files as people and spreadsheets save them. What is ambiguous is refused, not guessed."""

from __future__ import annotations

import codecs
import csv
import io
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

import numpy as np

from moose_runtime.errors import InputError
from moose_runtime.values import Array

_NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE | re.ASCII)
_INTEGER = re.compile(r"[-+]?\d{1,20}", re.ASCII)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}", re.ASCII)
_SPACED_THOUSANDS = re.compile(r"[-+]?\d{1,3}( \d{3})+(\.\d+)?", re.ASCII)
_NOT_A_NAME = re.compile(r"|#?n/?a|#\w+[!?]|null|none|true|false|[-?.\d]+", re.IGNORECASE)
_SPELLINGS = {**dict.fromkeys(("", "na", "n/a", "#n/a", "null"), "nan"), "true": "1", "false": "0"}
_SEPARATOR = re.compile(r'[,;\t"\r\n]')
_SAMPLE_ROWS = 200
_MOST_TITLES = 10


class Row(NamedTuple):
    line: int
    cells: list[str]


class _Mark(NamedTuple):
    """A dot or a comma in numbers."""

    error: InputError  # about its first use
    grouped: bool  # whether every use could separate thousands


@dataclass(frozen=True)
class Table:
    """A file, or a piece of one."""

    source: str
    delimiter: str
    names: list[str] | None
    rows: list[Row]
    done: float  # the fraction of the file that has been read
    is_last: bool
    marks: dict[Any, dict[str, _Mark]]  # by columns, in this piece and those before: only all can settle a doubt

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

    def numbers(self, columns: Sequence[str] | None = None, missing: bool = False, whole: bool = False) -> Array:
        """A 2-D array. With `missing`, a cell that is empty or says NA is NaN, and True and False are 1 and 0.

        If they must be `whole`, NaN and fractions are refused.
        """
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
        marks = self.marks.setdefault(tuple(chosen), {})
        for mark in ".,":
            if found := [position for position, cell in enumerate(cells) if mark in cell]:
                grouped = all(_THOUSANDS.fullmatch(cells[position].replace(".", ",")) for position in found)
                error = refuse(found[0], "may have a thousands separator; save the file without those")
                first = marks.get(mark, _Mark(error, True))
                marks[mark] = _Mark(first.error, first.grouped and grouped)
        if len(marks) == 2:
            raise marks[","].error
        if self.is_last and (unusual := marks.get("." if self.delimiter == ";" else ",")) and unusual.grouped:
            raise unusual.error
        cells = [cell.replace(",", ".") for cell in cells] if "," in marks else cells
        values = _parsed(cells)
        if whole and values.dtype.kind == "f" and (faults := np.flatnonzero(values != np.floor(values))).size:
            cells = [row.cells[index] for row in self.rows for index in chosen]
            raise refuse(
                int(faults[0]),
                "is not a whole number" if cells[faults[0]] else "is empty, and a whole number is needed",
            )
        return values.reshape(len(self.rows), len(chosen))

    def position(self, name: str) -> int:
        if self.names is None:
            raise InputError(f"{self.source} has no header, so it has no column {name!r}.")
        matches = [index for index, own in enumerate(self.names) if own == name]
        matches = matches or [index for index, own in enumerate(self.names) if own.casefold() == name.casefold()]
        matches = matches or ([0] if self.names[0].casefold() == f"# {name.casefold()}" else [])  # np.savetxt's header
        if len(matches) != 1:
            raise InputError(f"{self.source} has {len(matches) or 'no'} columns named {name!r}.")
        return matches[0]


def _parsed(cells: list[str]) -> Array:
    if all(map(_INTEGER.fullmatch, cells)):
        for dtype in (np.int64, np.uint64):
            with suppress(OverflowError):
                return np.array(list(map(int, cells)), dtype)
    return np.array(cells, np.float64)


def _encoding(file: BinaryIO) -> str:
    start = file.read(4)
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in start[:2]:
        return "utf-16-le" if start[0] else "utf-16-be"
    file.seek(0)
    try:
        deque(codecs.iterdecode(iter(partial(file.read, 1 << 20), b""), "utf-8"), maxlen=0)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8-sig"


def _lines(text: TextIO) -> Iterator[str]:
    text.seek(0)
    for line in iter(text.readline, ""):
        if "\0" in line:
            raise csv.Error
        yield line.rstrip("\x1a")


def _rows(text: TextIO, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(_lines(text), delimiter=delimiter, skipinitialspace=True)
    for record in reader:
        record = record[1:] if delimiter == " " and record[:1] == ["#"] else record
        yield Row(reader.line_num, [cell.strip().replace("\N{MINUS SIGN}", "-") for cell in record])


def _sample(text: TextIO, delimiter: str) -> list[Row]:
    return list(islice((row for row in _rows(text, delimiter) if any(row.cells)), _SAMPLE_ROWS))


def _delimiter(text: TextIO) -> str:
    """The comma comes last, since it may be the decimal mark."""
    for candidate in ";\t|":
        with suppress(csv.Error):  # a wide line is one huge cell under the wrong delimiter
            sample = _sample(text, candidate)
            if sample and all(len(row.cells) > 1 for row in sample[len(sample) // 2 :]):
                return candidate
    with suppress(csv.Error):
        sample = _sample(text, " ")
        rows = [list(filter(None, row.cells)) for row in sample[len(sample) // 2 :]]
        numbers = all(len(row) > 1 and all(_NUMBER.fullmatch(cell) and "," not in cell for cell in row) for row in rows)
        if numbers and not all(_SPACED_THOUSANDS.fullmatch(" ".join(row)) for row in rows):
            return " "
    return ","


def _filled(row: Row) -> int:
    """The row's width, without the empty cells at its end."""
    return max(index for index, cell in enumerate(row.cells) if cell) + 1


def _has_number(row: Row) -> bool:
    return any(_NUMBER.fullmatch(cell) for cell in row.cells)


def _is_no_title(row: Row, width: int) -> bool:
    return _filled(row) >= min(width, 2) or _has_number(row)


def _split(source: str, rows: list[Row]) -> tuple[Row | None, int]:
    """The header and the width. Above the first number may stand titles, of one cell, and then a header."""
    first = next((index for index, row in enumerate(rows) if _has_number(row)), None)
    if first is None:
        raise InputError(f"{source} has no rows of numbers separated by commas, semicolons or tabs.")
    width = Counter(map(_filled, rows[first:])).most_common(1)[0][0]
    top = next((index for index in range(first) if _is_no_title(rows[index], width)), first)
    head = rows[top].cells[: _filled(rows[top])]
    if top < first and not all(map(_NOT_A_NAME.fullmatch, head)):
        return rows[top], len(head)
    if (numbers := head if head[0] else head[1:]) == list(map(str, range(len(numbers)))):  # as pandas names columns
        raise InputError(f"{source}: line {rows[top].line} may be a header or data; name the columns in words.")
    return None, width


def _data(source: str, rows: Iterable[Row], header: Row | None, start: int, width: int) -> Iterator[Row]:
    empty = None
    for row in rows:
        if row.line < start:
            continue
        if not any(row.cells):
            empty = empty or (row if max(len(row.cells), 1) >= width else None)
            continue
        if empty:  # skipping a row of missing values would shift every result after it
            raise InputError(f"{source}, line {empty.line}: the row is empty. Fill it in, or delete it.")
        if len(row.cells) < width or _filled(row) > width:
            expected = f"the header on line {header.line} has" if header else "most lines have"
            raise InputError(f"{source}, line {row.line}: there are {_filled(row)} cells, but {expected} {width}.")
        del row.cells[width:]
        yield row


def read_tables(
    path: Path, most_cells: int | None, is_header: Callable[[list[str]], bool] = lambda cells: False, multiple: int = 1
) -> Iterator[Table]:
    """The file in pieces, whose rows number a power of two times `multiple`. `is_header` may know the header."""
    try:
        with open(path, "rb") as raw:
            file = raw if raw.seekable() else io.BytesIO(raw.read())
            text, size = io.TextIOWrapper(file, _encoding(file), newline=""), file.seek(0, io.SEEK_END)
            sample = _sample(text, delimiter := _delimiter(text))
            header = next((row for row in sample[:_MOST_TITLES] if is_header(row.cells)), None)
            header, width = (header, _filled(header)) if header else _split(path.name, sample)
            start = header.line + 1 if header else next(row.line for row in sample if _is_no_title(row, width))
            rows = _data(path.name, _rows(text, delimiter), header, start, width)
            count = most_cells and multiple << max((most_cells // width // multiple).bit_length() - 1, 0)
            piece, marks = list(islice(rows, count)), dict[Any, dict[str, _Mark]]()
            if not piece:
                raise InputError(f"{path.name} has no rows below its header.")
            while piece:
                done, following = file.tell() / size, list(islice(rows, 1))
                yield Table(path.name, delimiter, header and header.cells[:width], piece, done, not following, marks)
                piece = following and [*following, *islice(rows, count and count - 1)]
    except (UnicodeError, csv.Error):
        raise InputError(f"{path.name} is not a CSV file; save it as CSV in UTF-8.") from None


def read_table(path: Path) -> Table:
    [table] = read_tables(path, None)
    return table


def _cell(value: object) -> str:
    """Text stays as it is, so that ids still join. It is quoted if like a number, and marked if like a formula."""
    if not isinstance(value, str):
        return str(value)
    is_number = bool(_NUMBER.fullmatch(value)) and any(map(str.isdigit, value))
    if not is_number and value.lstrip().startswith(("=", "+", "-", "@")):
        value = f"'{value}"
    return '"' + value.replace('"', '""') + '"' if is_number or not value or _SEPARATOR.search(value) else value


def write_table(file: BinaryIO, columns: Mapping[str, Array], header: bool = True) -> None:
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    for row in chain([columns] if header else [], rows):
        file.write(f"{','.join(map(_cell, row))}\r\n".encode())
