"""A sheet is what every format of table is opened as: rows of text. Limits on compressed files are here too."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from moose_runtime.errors import ConfigurationError, InputError, MooseError

NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE | re.ASCII)

# A small compressed file can stand for any amount of work. A plain CSV file shows its size, and has no limit.
MOST_UNPACKED_BYTES = 2 << 30
MOST_CELLS = 1 << 28

_SAMPLE_ROWS = 200
_SAMPLE_CELLS = 1 << 23


class TableError(InputError):
    """A file is damaged, too large, or more than a table. Its `message` quotes nothing of the file."""


class Row(NamedTuple):
    """The cells of one row, as text."""

    line: int  # as the file's users count, from 1
    cells: list[str]


@dataclass(frozen=True)
class Sheet:
    """An open file of any format, whose rows can be read more than once."""

    rows: Callable[[], Iterator[Row]]  # each call starts from the top
    fraction_read: Callable[[Row], float]  # given the last row that was read
    unit: str = "line"  # what the file's users call a row
    delimiter: str = ","
    names: list[str] | None = None  # of the columns, in a format that keeps them apart from the rows
    packed_rows: int = 0  # how many rows a compressed file is known to hold
    titles: Sequence[str] = ()  # of a workbook's sheets that hold a table, of which this is the first
    categoricals: Collection[str] = ()  # the columns that pandas had as categorical


def as_typed(cell: str) -> str:
    """Return a cell that a person may have typed, without spaces around it and with an ASCII minus in a number."""
    cell = cell.strip()
    if "\N{MINUS SIGN}" in cell and NUMBER.fullmatch(number := cell.replace("\N{MINUS SIGN}", "-")):
        return number
    return cell


def has_number(row: Row) -> bool:
    return any(NUMBER.fullmatch(cell) for cell in row.cells)


def first_rows(rows: Iterable[Row]) -> list[Row]:
    """Return enough of the rows that are not empty to tell the table's layout."""
    sample, cells = [], 0
    for row in rows:
        if any(row.cells):
            sample.append(row)
            cells += len(row.cells)
            if len(sample) == _SAMPLE_ROWS or cells > _SAMPLE_CELLS:
                break
    return sample


def filled_width(row: Row) -> int:
    """Return the row's width, without the empty cells at its end."""
    return max(index for index, cell in enumerate(row.cells) if cell) + 1


def too_large(path: Path, limit: str) -> TableError:
    """Return the refusal of a compressed file that stands for more than `limit`."""
    return TableError(f"{path.name} unpacks to more than the limit of {limit}. Split it, or save it as plain CSV.")


def check_unpacked(path: Path, size: int = 0, cells: int = 0) -> None:
    """Refuse a compressed file that unpacks to so many bytes or cells, if that is too many."""
    if size > MOST_UNPACKED_BYTES:
        raise too_large(path, f"{MOST_UNPACKED_BYTES >> 30} GiB")
    if cells > MOST_CELLS:
        raise too_large(path, f"{MOST_CELLS:,} cells")


def from_extra(module: str, path: Path) -> Any:
    """Import a library of the `tables` extra."""
    try:
        return import_module(module)
    except ImportError:
        raise ConfigurationError(
            f"Reading {path.name} needs the `tables` extra: pip install 'moose-py[tables]'. Or save it as CSV."
        ) from None


@contextmanager
def as_damage(path: Path, kind: str) -> Iterator[None]:
    """Report a library's failure as a damaged file. Parsers of ZIP, XML and Thrift raise errors of many classes."""
    try:
        yield
    except MooseError:
        raise
    except MemoryError:
        raise TableError(f"{path.name} unpacks to more than there is memory for.") from None
    except Exception as error:
        raise TableError(f"{path.name} is not a complete {kind} file. Save it again.", private=str(error)) from None
