"""This storage lasts as long as the process."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from moose_runtime.errors import StorageError
from moose_runtime.storage.base import AS_DATA, SHARE_QUERY, read_query
from moose_runtime.storage.shares.store import MemoryShares
from moose_runtime.storage.tables.totals import totals_error, totals_in_frame
from moose_runtime.values import Layout


class MemoryStorage:
    """A storage that keeps its own copies of values, so that no caller can change them in place."""

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self._values = deepcopy(dict(values or {}))
        self.shares = MemoryShares()

    def load(self, key: str, query: str = "") -> Any:
        if query == SHARE_QUERY:
            return self.shares.load(key)
        if key not in self._values:
            raise StorageError(f"There is no stored value {key!r}.")
        value, (columns, last_row_is_data) = self._values[key], read_query(query)
        if not last_row_is_data and (row := totals_in_frame(value)):
            error = totals_error(repr(key), "row", row, AS_DATA)
            raise StorageError(error.message, private=error.private)
        if columns is None:
            return deepcopy(value)
        if not set(columns) <= set(getattr(value, "columns", ())):
            raise StorageError(f"{key!r} is not a data frame with the columns {columns}.")
        return value[columns]

    def save(self, key: str, value: Any) -> None:
        self._values[key] = deepcopy(value)

    def check_save(self, key: str, layout: Layout) -> None:
        """Any key and any value will do."""
