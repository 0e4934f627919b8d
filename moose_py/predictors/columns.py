"""The names of a table's columns: finding them, matching them with a model's, and telling them from a row of data."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from moose_py.frontends.onnx import Port
from moose_py.predictors.notices import InputWarning, warn
from moose_runtime.errors import InputError
from moose_runtime.values import Array

_ID = re.compile(r"(.*[\W_])?(id|key|index|no|nr)|unnamed.*", re.IGNORECASE)  # names such as customer_id
_SHOWN_NAMES = 3

# What a cell of data looks like, and the name of a column does not.
_NUMBER = r"[-+]?[$€£]?(\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?%?"
_MARKER = r"[-+]?(nan|inf|infinity)|#?n/?a|#n/a n/a|<na>|nat|null|none|[-?.]+|unnamed: \d+|-?1\.#(ind|qnan)"
_FLAG = r"true|false|yes|no"
_TIME = r"\d{1,2}:\d\d(:\d\d([.,]\d+)?)? ?([ap]m|z|[-+]\d\d:?\d\d)?"
_DATE = rf"\d{{1,4}}[-/. ](\d{{1,2}}|[a-z]{{3}})[-/. ]\d{{1,4}}([ t]{_TIME})?"
_NO_LETTERS = r"[\W\d_]+"  # such as <5 or 52_000
_REPEAT = r"(\.\d+)?"  # which pandas adds to a name that it has met before
_VALUE = re.compile(rf"({_NUMBER}|{_MARKER}|{_FLAG}|{_TIME}|{_DATE}|{_NO_LETTERS}){_REPEAT}", re.IGNORECASE)
_REAL = re.compile(rf"(?=.*[.,e]){_NUMBER}{_REPEAT}", re.IGNORECASE)


def simplified(name: Any) -> str:
    """Return a name in lower case and with underscores for its punctuation, since exporters change both."""
    return "".join(letter if letter.isalnum() else "_" for letter in str(name).casefold()).strip("_")


class NamedRows(np.ndarray[Any, Any]):
    """An array that was read from a file, with the names of its columns."""

    names: Sequence[str] | None = None


def column_names(x: Any) -> list[str] | None:
    """Return the names of the columns of a data frame or a file, or None unless they are distinct words."""
    names = list((x.names or ()) if isinstance(x, NamedRows) else getattr(x, "columns", ()))
    are_words = all(isinstance(name, str) and name for name in names)
    return names if names and are_words and len(set(names)) == len(names) else None


def match_names(wanted: Sequence[str], given: Sequence[Any]) -> list[Any]:
    """Return the given name that matches each wanted one: exactly, or else apart from case and punctuation."""
    loosely: dict[str, list[Any]] = {}
    for name in given:
        loosely.setdefault(simplified(name), []).append(name)
    # Among the names that match loosely, an exact match wins.
    candidates = [loosely.get(simplified(name), []) for name in wanted]
    found = [[each for each in some if each == name] or some for name, some in zip(wanted, candidates, strict=True)]
    if missing := [name for name, some in zip(wanted, found, strict=True) if len(some) != 1]:
        raise InputError(f"The model takes columns by name, and these are missing or not unique: {', '.join(missing)}.")
    names = [some[0] for some in found]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"The column {repeated[0]!r} is named for several of the model's columns. Name each once.")
    return names


def first_few(names: Sequence[Any]) -> str:
    """Return the first few names, in quotes, for a message."""
    return ", ".join(map(repr, names[:_SHOWN_NAMES])) + (", ..." if len(names) > _SHOWN_NAMES else "")


def check_column_count(port: Port, names: Sequence[Any], leaving_out: str, naming: str) -> None:
    """Refuse a table of more columns than the model takes.

    The message tells the user two remedies: `leaving_out` drops the column `{name}`, and `naming` names the columns.
    """
    width = port.shape[1] if port.shape and len(port.shape) == 2 else None
    if width is None or len(names) <= width:
        return
    suspect = next((name for name in names if _ID.fullmatch(str(name))), names[0])
    raise InputError(
        f"The model takes {width} features, and the input has {len(names)}: {first_few(names)}. If {suspect!r} only "
        f"identifies the rows, use {leaving_out.format(name=suspect)}. Or name the model's columns with {naming}."
    )


def warn_of_unchecked_names(source: str, names: Sequence[str], naming: str) -> None:
    """Warn that a header cannot be checked. `naming` is how the user would name the model's columns."""
    warn(
        InputWarning(
            f"The model has no names for its columns, so the header of {source} is not checked, and they are taken in "
            f"its order: {first_few(names)}. Name them in the model's order with {naming}."
        )
    )


def as_columns(arrays: Iterable[tuple[str, Array]]) -> dict[str, Array]:
    """Return named arrays as the columns of one table.

    The columns of a wide array are numbered, and a heading that is taken gets an underscore.
    """
    columns: dict[str, Array] = {}
    for name, value in arrays:
        flat = value.reshape(len(value), math.prod(value.shape[1:]))
        for index, column in enumerate(flat.T):
            heading = name if flat.shape[1] == 1 else f"{name}_{index}"
            while heading in columns:
                heading += "_"
            columns[heading] = column
    return columns


def may_be_a_row(names: Sequence[str], texts: Mapping[str, Collection[str]] | None = None) -> bool:
    """Return whether a header may be a row of data: one name is a number with a fraction, or all read as values.

    `texts` has the values of each column of text, by its name. A word reads as a value only above such a column. If all
    the names are words, each must also occur in its own column.
    """
    if list(names) in ([str(start + each) for each in range(len(names))] for start in (0, 1)):  # mere positions
        return False
    if any(_REAL.fullmatch(name.strip()) for name in names):
        return True
    words, texts = [name for name in names if not _VALUE.fullmatch(name.strip())], texts or {}
    has_other_values = len(words) < len(names)
    return all(name in texts and (has_other_values or name in texts[name]) for name in words)


def header_may_be_a_row(sample: Any) -> bool:
    """Return whether a sample's header may be its first row, as when pandas reads a file that has no header."""
    names = column_names(sample) or []
    columns = {name: np.asarray(sample[name]) for name in names if hasattr(sample, "columns")}
    texts = {name: {cell for cell in x if isinstance(cell, str)} for name, x in columns.items() if x.dtype.kind in "OU"}
    return may_be_a_row(names, {name: words for name, words in texts.items() if words})
