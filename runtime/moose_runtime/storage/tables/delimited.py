"""This module reads CSV files as people and spreadsheets save them, plain or compressed with gzip."""

from __future__ import annotations

import csv
import gzip
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TextIO

from moose_runtime.storage.tables.sheet import (
    NUMBER,
    Row,
    Sheet,
    TableError,
    as_damage,
    as_typed,
    check_unpacked,
    first_rows,
    too_large,
)

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_LONGEST_PACKED_LINE = 4 << 20
_SPACED_THOUSANDS = re.compile(r"[-+]?\d{1,3}( \d{3})+(\.\d+)?", re.ASCII)


def _lines(text: TextIO) -> Iterator[str]:
    """Yield the lines from the top, without the Ctrl-Z in which DOS ends a text. A NUL shows that it is no text."""
    text.seek(0)
    for line in iter(text.readline, ""):
        if "\0" in line:
            raise csv.Error
        yield line.rstrip("\x1a")


def _rows(text: TextIO, delimiter: str) -> Iterator[Row]:
    """Yield the rows from the top, without the "#" that `np.savetxt` puts before a header."""
    reader = csv.reader(_lines(text), delimiter=delimiter, skipinitialspace=True)
    for record in reader:
        record = record[1:] if delimiter == " " and record[:1] == ["#"] else record
        yield Row(reader.line_num, list(map(as_typed, record)))


def _delimiter(text: TextIO) -> str:
    """Find what separates the cells. The comma comes last, since it may be the decimal mark.

    A delimiter must split every row in the second half of a sample, which is past any titles. A space counts only
    between plain numbers, and not if each row could be one number such as "1 234 567".
    """
    for candidate in ";\t|":
        with suppress(csv.Error):  # a wide line is one huge cell under the wrong delimiter
            sample = first_rows(_rows(text, candidate))
            if sample and all(len(row.cells) > 1 for row in sample[len(sample) // 2 :]):
                return candidate
    with suppress(csv.Error):
        sample = first_rows(_rows(text, " "))
        rows = [list(filter(None, row.cells)) for row in sample[len(sample) // 2 :]]
        numeric = all(len(row) > 1 and all(NUMBER.fullmatch(cell) and "," not in cell for cell in row) for row in rows)
        if numeric and not all(_SPACED_THOUSANDS.fullmatch(" ".join(row)) for row in rows):
            return " "
    return ","


def detect_encoding(file: IO[bytes], block_bytes: int = 1 << 20) -> str | None:
    """Return the encoding of a text file, or None if it is in none that tables come in.

    Plain ASCII suits several encodings, so chardet sees the first block that holds anything else, and the next one.
    """
    import chardet  # which most runs do without

    file.seek(0)
    blocks = iter(lambda: file.read(block_bytes), b"")
    file.seek(next((number for number, block in enumerate(blocks) if not block.isascii()), 0) * block_bytes)
    excerpt = file.read(2 * block_bytes).replace(b"\x1a", b" ")  # DOS ends a text in Ctrl-Z, which looks binary
    encoding = chardet.detect(excerpt, max_bytes=2 * block_bytes, include_encodings=_ENCODINGS)["encoding"]
    return "utf-8" if encoding == "ascii" else encoding


@contextmanager
def _sheet(path: Path, file: IO[bytes] | Any, size: int, packed_rows: int = 0) -> Iterator[Sheet]:
    """Open the `size` bytes of a CSV file in the encoding and with the delimiter that they seem to have."""
    refusal = TableError(
        f"{path.name} is not a CSV file in UTF-8, UTF-16 or Windows-1252. Save it as CSV in UTF-8, or as a file named "
        ".csv.gz, .parquet or .xlsx."
    )
    if (encoding := detect_encoding(file)) is None:
        raise refusal
    try:
        text = io.TextIOWrapper(file, encoding, newline="")
        delimiter = _delimiter(text)
        yield Sheet(
            lambda: _rows(text, delimiter), lambda row: file.tell() / size, delimiter=delimiter, packed_rows=packed_rows
        )
    except (UnicodeError, csv.Error):
        raise refusal from None


@contextmanager
def open_csv(path: Path) -> Iterator[Sheet]:
    """Open a plain CSV file. A pipe is read into memory, since its rows are needed more than once."""
    with open(path, "rb") as raw:
        file = raw if raw.seekable() else io.BytesIO(raw.read())
        with _sheet(path, file, file.seek(0, io.SEEK_END)) as sheet:
            yield sheet


def _measure(path: Path, file: gzip.GzipFile) -> tuple[int, int]:
    """Return how many bytes and lines a gzip file unpacks to. Its own record of the size is only modulo 4 GiB."""
    size = lines = 0
    while block := file.read(_LONGEST_PACKED_LINE):
        ends = block.count(b"\n") or block.count(b"\r")
        if not ends and len(block) == _LONGEST_PACKED_LINE:
            raise too_large(path, f"{_LONGEST_PACKED_LINE >> 20} MiB in one line")
        size, lines = size + len(block), lines + ends
        check_unpacked(path, size, lines)
    return size, lines


@contextmanager
def open_gzip(path: Path) -> Iterator[Sheet]:
    """Open a compressed CSV file, after a pass that checks what it unpacks to."""
    with gzip.GzipFile(path) as file:
        with as_damage(path, "gzip"):
            size, lines = _measure(path, file)
        with _sheet(path, file, size, lines) as sheet:
            yield sheet
