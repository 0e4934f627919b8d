"""Storage that lasts as long as the process."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from moose_runtime.errors import StorageError
from moose_runtime.storage import shares
from moose_runtime.storage.base import selected_columns


class MemoryStorage:
    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self._values = deepcopy(dict(values or {}))
        self._shares: dict[str, shares.Share] = {}

    def load(self, key: str, query: str = "") -> Any:
        if query == shares.QUERY:
            if key not in self._shares:
                raise StorageError(f"There is no stored secret {key!r}.")
            return self._shares[key]
        if key not in self._values:
            raise StorageError(f"There is no stored value {key!r}.")
        value, columns = self._values[key], selected_columns(query)
        if columns is None:
            return deepcopy(value)
        if not set(columns) <= set(getattr(value, "columns", ())):
            raise StorageError(f"{key!r} is not a data frame with the columns {columns}.")
        return value[columns]

    def save(self, key: str, value: Any) -> None:
        (self._shares if isinstance(value, shares.Share) else self._values)[key] = deepcopy(value)
