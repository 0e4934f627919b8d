"""This module tells a row of totals at the end of a table from a row of data.

A word such as "Total" may be a name, and 1, 2, 3 ends in a sum, so neither is enough alone. A row holds totals if it
has such a word where the rows above have numbers, if it has a label and adds up, or if it adds up in more digits than
chance explains.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from itertools import islice
from typing import Any

import numpy as np

from moose_runtime.storage.tables.sheet import NUMBER, Row, TableError
from moose_runtime.values import Array

_LABEL = re.compile(
    r"\W*(\w+ )?((sub)?total[eist]*|totaal|sums?|summe|summa|suma|somme|somma|soma|gesamt\w*|insgesamt|razem|celkem"
    r"|toplam|итого|всего|合計|合计|总计|總計|합계|Σ|mean|average|avg|mittelwert|durchschnitt|moyenne|promedio)\b",
    re.IGNORECASE,
)
_LAST_ROWS = 3  # that are looked at, since totals may be followed by averages
_FEWEST_TERMS = 3  # of a sum without a label: rows such as x, 2x, 3x are common
_CONVINCING_DIGITS = 4  # of agreement over all columns, beyond which chance is ruled out
_MOST_LABELS = 1000  # that are remembered of a column
_MOST_COLUMNS = 512  # that are followed: more add little evidence, and would slow down rows of pixels


def _number(cell: str) -> float:
    """Return a cell as a float, which is NaN if it is no number."""
    return float(cell.replace(",", ".")) if NUMBER.fullmatch(cell) else math.nan


def _numbers(cells: Sequence[str]) -> Array:
    """Return the cells as floats, with NaN for those that are no finite number."""
    try:
        values = np.array(cells, float)
    except ValueError:
        values = np.array(list(map(_number, cells)))
    return np.where(np.isfinite(values), values, np.nan)


def _decimal(cell: str) -> Decimal:
    """Return the number as it is written. An exponent may be too long for that, and then the number is zero."""
    return Decimal(cell.replace(",", ".") if _number(cell) else 0)


def _last_place(cell: str) -> float:
    """Return the value of a number's last decimal place: 0.01 for "1.25", and 1 if it has no decimals."""
    return 10.0 ** min(int(_decimal(cell).as_tuple().exponent), 0)


def _digits(cell: str, slack: float) -> float:
    """Count a number's digits above `slack`, without zeros at its end, since round numbers agree by chance.

    "1234" has 4 if the slack is small, and "1200" has 2. The least is 0.5, so that any agreement counts for something.
    """
    written = len(_decimal(cell).normalize().as_tuple().digits)
    return max(min(written, math.log10(abs(_number(cell))) - math.log10(slack or math.ulp(0))), 0.5)


def _most_agree(evidence: Sequence[float]) -> bool:
    """Say whether more than half of the columns have any evidence."""
    return evidence.count(0) < len(evidence) / 2


def _texts(series: Any) -> list[str]:
    """Return a pandas column's cells as text, which is empty where one is missing."""
    cells = series.to_numpy(object) if series.dtype.kind != "M" else ["a date"] * len(series)  # which is slow to write
    return ["" if is_missing else str(cell) for cell, is_missing in zip(cells, series.isna().tolist(), strict=True)]


class _Column:
    """A summary of a column's cells so far."""

    def __init__(self) -> None:
        self.count = self.terms = 0  # how many cells are numbers, and how many of those are not zero
        self.empty = self.words = 0  # how many others are empty, and how many are not
        self.total = self.magnitude = self.largest = 0.0  # the sum, the sum of the absolute values, and their greatest
        self.labels: set[str] = set()  # words like those of totals that rows of data have, such as "average"

    def add(self, cells: Sequence[str]) -> None:
        values = _numbers(cells)
        values, empty = values[~np.isnan(values)], cells.count("")
        self.add_numbers(values)
        self.empty += empty
        self.words += len(cells) - len(values) - empty
        if len(values) + empty < len(cells) and len(self.labels) < _MOST_LABELS:
            self.labels.update(filter(_LABEL.match, set(cells)))

    def add_numbers(self, values: Array) -> None:
        self.count += len(values)
        self.terms += int(np.count_nonzero(values))
        with np.errstate(over="ignore", invalid="ignore"):
            self.total += float(values.sum())
            self.magnitude += float(np.abs(values).sum())
        self.largest = max(self.largest, float(np.abs(values).max(initial=0)))

    def sum_evidence(self, cell: str) -> float:
        """Return in about how many digits the cell agrees with the column's sum; zero if it does not."""
        value, unit = _number(cell), _last_place(cell)
        # A spreadsheet shows rounded terms and adds exact ones, and a data frame may add in float32.
        slack = unit / 2 + min(unit * math.sqrt(self.count), abs(value) / 100) + 1e-6 * self.magnitude
        # A long column that is centred on zero has a slack that covers most of its values.
        if abs(value) <= slack or self.terms < min(self.count, 2) or not abs(value - self.total) <= slack:
            return 0
        stands_out = max(self.terms - 2, 0) if abs(value) > self.largest else 0  # less likely with each further term
        return _digits(cell, slack) + stands_out

    def mean_evidence(self, cell: str) -> float:
        """Return in about how many digits the cell agrees with the column's mean; zero if it does not.

        The cell must be smaller in magnitude than the largest, since every row of a constant column equals its mean.
        """
        value, slack = _number(cell), _last_place(cell) + 1e-6 * self.largest
        is_mean = abs(value - self.total / self.count) <= slack / 2
        return _digits(cell, slack) if is_mean and 0 < abs(value) < self.largest else 0


class TotalsFinder:
    """This follows a table's rows to find its totals, in memory that does not grow with their number."""

    def __init__(self, width: int) -> None:
        self._columns = [_Column() for _ in range(min(width, _MOST_COLUMNS))]
        self._last: list[Row] = []

    def add(self, rows: Sequence[Row]) -> None:
        """Add the next rows. The last few are held back, since they may be the totals."""
        rows = [*self._last, *rows]
        self._summarize(rows[:-_LAST_ROWS])
        self._last = rows[-_LAST_ROWS:]

    def add_series(self, series: Sequence[Any]) -> None:
        """Add a whole table, as a pandas series for each column. Numbers need not be turned into text."""
        for column, each in zip(self._columns, series, strict=True):
            if each.dtype.kind in "iuf":
                values = each.to_numpy(float, na_value=np.nan)[:-_LAST_ROWS]
                column.add_numbers(values[np.isfinite(values)])
            else:
                column.add(_texts(each.iloc[:-_LAST_ROWS]))
        last = zip(*(_texts(each.iloc[-_LAST_ROWS:]) for each in series), strict=True)
        above = max(len(series[0]) - _LAST_ROWS, 0)
        self._last = [Row(line, list(cells)) for line, cells in enumerate(last, above + 1)]

    def _summarize(self, rows: Sequence[Row]) -> None:
        for column, cells in zip(self._columns, zip(*(row.cells for row in rows), strict=True), strict=False):
            column.add(cells)

    def find(self) -> Row | None:
        """Return the row of totals, if there is one. Call it once, after all rows are added."""
        for row in self._last:
            if self._holds_totals(row, row is self._last[-1]):
                return row
            self._summarize([row])
        return None

    def _holds_totals(self, row: Row, is_last: bool) -> bool:
        """Judge a row against the summaries of the rows above it, by the rule at the top of this module."""
        pairs = list(zip(self._columns, row.cells, strict=False))
        labelled = [column for column, cell in pairs if _LABEL.match(cell) and cell not in column.labels]
        if any(column.count >= _FEWEST_TERMS and not column.words for column in labelled):
            return True
        numeric = [(column, cell) for column, cell in pairs if column.terms and math.isfinite(_number(cell))]
        sums = [column.sum_evidence(cell) for column, cell in numeric]
        most_add_up = _most_agree(sums)
        if labelled:
            means = [column.mean_evidence(cell) for column, cell in numeric]
            are_means = _most_agree(means) and sum(means) >= _CONVINCING_DIGITS
            return most_add_up or are_means or sum(sums) >= _CONVINCING_DIGITS
        # This is so if the row leaves empty a column of text that every row above it fills.
        lacks_name = any(column.words and not column.empty and not cell for column, cell in pairs)
        has_terms = any(column.count >= _FEWEST_TERMS for column, _ in numeric)
        return is_last and most_add_up and (lacks_name or (has_terms and sum(sums) >= _CONVINCING_DIGITS))


def totals_in_frame(frame: Any) -> Row | None:
    """Return a pandas data frame's row of totals, if it has one. Its label may stand in the index."""
    if not hasattr(frame, "iloc") or frame.ndim != 2 or frame.empty or len(frame) < 2:
        return None
    labels = [frame.index.to_series()] if frame.index.dtype.kind == "O" else []
    series = labels + [each for _, each in islice(frame.items(), _MOST_COLUMNS - 1)]
    totals = TotalsFinder(len(series))
    totals.add_series(series)
    return totals.find()


def totals_error(source: str, unit: str, row: Row, as_data: str) -> TableError:
    """Return the refusal of a row of totals. `as_data` is the caller's way to say that the row is data."""
    shown = ", ".join(repr(cell[:20]) for cell in row.cells[:4]) + (", ..." if len(row.cells) > 4 else "")
    return TableError(
        f"{source} ends in a row that seems to hold totals. Delete that row, or if it is data, give {as_data}.",
        private=f"It is {unit} {row.line}: {shown}",
    )
