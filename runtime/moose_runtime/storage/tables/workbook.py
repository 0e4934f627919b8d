"""This module reads Excel's .xlsx files through openpyxl."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, time
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import ZipFile

from moose_runtime.errors import InputError
from moose_runtime.storage.tables.sheet import (
    Row,
    Sheet,
    as_damage,
    as_typed,
    check_unpacked,
    filled_width,
    first_rows,
    from_extra,
    has_number,
    too_large,
)

_MOST_ROWS = 1 << 20  # as in Excel
_MOST_HELD_BYTES = 256 << 20  # of shared text and styles, which are in memory whole, unlike the sheets


def _text(value: object) -> str:
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return "" if value is None else as_typed(str(value))


class _Workbook:
    """An open workbook. A formula stands for its saved result, which openpyxl gives only on a second reading."""

    def __init__(self, openpyxl: Any, path: Path, file: BinaryIO) -> None:
        self._openpyxl, self._path, self._file = openpyxl, path, file
        with ZipFile(file) as archive:
            parts = archive.infolist()  # whose sizes zipfile enforces
            check_unpacked(path, sum(part.file_size for part in parts))
            held = [part for part in parts if not part.filename.startswith(("xl/worksheets/sheet", "xl/media/"))]
            if sum(part.file_size for part in held) > _MOST_HELD_BYTES:
                raise too_large(path, f"{_MOST_HELD_BYTES >> 20} MiB of text and styles")
            settings = archive.read("xl/workbook.xml") if "xl/workbook.xml" in archive.namelist() else b""
        # Libraries that compute no formulas leave this request for Excel, and some write 0 for each result.
        self._is_uncomputed = bool(re.search(rb'fullCalcOnLoad="(1|true)"', settings))
        self.sheets = [sheet for sheet in self._load(data_only=False).worksheets if sheet.sheet_state == "visible"]

    def _load(self, data_only: bool) -> Any:
        return self._openpyxl.load_workbook(self._file, read_only=True, data_only=data_only, keep_links=False)

    @cached_property
    def _results(self) -> Any:
        return self._load(data_only=True)

    def _records(self, sheet: Any) -> Iterator[Any]:
        """Yield each row of a sheet as openpyxl's cells, up to the limits on rows and cells."""
        sheet.reset_dimensions()  # some writers state them wrongly, and rows would be cut off
        count = 0
        for line, record in enumerate(sheet.iter_rows(), 1):
            count += len(record)
            check_unpacked(self._path, cells=count)
            if line > _MOST_ROWS:
                raise too_large(self._path, f"{_MOST_ROWS:,} rows")
            yield record

    def _result(self, formula: Any, saved: Any) -> object:
        """Return a formula's saved result, or else the formula itself, so that it is not taken for a missing value."""
        is_missing = saved.value is None and saved.data_type != "str"
        if is_missing or (self._is_uncomputed and saved.value == 0):
            return getattr(formula.value, "text", formula.value)
        return saved.value

    def rows(self, sheet: Any) -> Iterator[Row]:
        """Yield a sheet's rows as text. The second reading starts at the first formula, and then keeps up."""
        results, position = None, 0
        with as_damage(self._path, ".xlsx"):
            for line, record in enumerate(self._records(sheet), 1):
                values = [cell.value for cell in record]
                if formulas := [index for index, cell in enumerate(record) if cell.data_type == "f"]:
                    results = results or self._records(self._results[sheet.title])
                    # The second reading skips the rows between the last one with a formula and this one.
                    saved, position = next(islice(results, line - position - 1, None)), line
                    for index in formulas:
                        values[index] = self._result(record[index], saved[index])
                yield Row(line, list(map(_text, values)))


def _aligned(path: Path, rows: Iterator[Row], margin: int, width: int) -> Iterator[Row]:
    """Drop the empty columns left of the table, and add the empty cells that a sheet leaves out at a row's end.

    A row that has no cells at all stays so, and is then like an empty line.
    """
    for line, cells in rows:
        if any(cells[:margin]):
            raise InputError(f"{path.name}, row {line}: a cell lies left of the table. Move it, or delete it.")
        yield Row(line, cells[margin:] + [""] * (width - max(len(cells), margin)) if cells else [])


@contextmanager
def open_workbook(path: Path) -> Iterator[Sheet]:
    """Open the first visible sheet that has numbers, which skips a cover; or else the first that is not empty."""
    openpyxl = from_extra("openpyxl", path)
    warnings.filterwarnings("ignore", module=r"openpyxl\.")  # they quote cells, and would reach a worker's log
    with open(path, "rb") as file:
        with as_damage(path, ".xlsx"):
            book = _Workbook(openpyxl, path, file)
            heights = {sheet.title: sheet.max_row or _MOST_ROWS for sheet in book.sheets}
            samples = {sheet: first_rows(book.rows(sheet)) for sheet in book.sheets}
        used = [sheet for sheet, rows in samples.items() if any(map(has_number, rows))]
        if not (used := used or [sheet for sheet, rows in samples.items() if rows]):
            raise InputError(f"{path.name} has no rows in any visible sheet.")
        sample = samples[used[0]]
        # The margin is the number of empty columns left of the table.
        margin = min(next(index for index, cell in enumerate(row.cells) if cell) for row in sample)
        width = max(map(filled_width, sample))
        yield Sheet(
            lambda: _aligned(path, book.rows(used[0]), margin, width),
            lambda row: row.line / heights[used[0].title],
            "row",
            titles=[sheet.title for sheet in used],
        )
