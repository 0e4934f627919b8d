"""This module defines the interface of a storage, and the queries that a load can give it."""

from __future__ import annotations

import json
from typing import Any, NamedTuple, Protocol

from moose_runtime.errors import StorageError
from moose_runtime.storage.shares.store import ShareStore
from moose_runtime.values import Layout

SHARE_QUERY = "share"  # asks a storage for the share under a key, and not for the plain value

# How an error tells the user to load a last row that looks like totals.
AS_DATA = """the query '{"last_row_is_data": true}'"""


class Storage(Protocol):
    """The values that one host keeps under keys."""

    @property
    def shares(self) -> ShareStore:
        """Return the host's shares of secrets, which only a transaction changes."""

    def load(self, key: str, query: str = "") -> Any:
        """Return the array, number or string under `key`. With `SHARE_QUERY`, return the share under it."""

    def save(self, key: str, value: Any) -> None:
        """Store a plain value under `key`, in place of any that is there."""

    def check_save(self, key: str, layout: Layout) -> None:
        """Raise the error that `save` would for any value of this layout, and write nothing."""


class TableQuery(NamedTuple):
    """A query says which part of a table to load."""

    columns: list[str] | None  # None for all of them
    last_row_is_data: bool  # even if it looks like totals


def read_query(query: str) -> TableQuery:
    """Parse the JSON of a load's query. An empty one asks for everything."""
    try:
        fields = json.loads(query or "{}")
    except ValueError:
        fields = None
    if isinstance(fields, dict):
        names, is_data = fields.pop("select_columns", []), fields.pop("last_row_is_data", False)
        are_names = isinstance(names, list) and all(isinstance(name, str) for name in names)
        if are_names and isinstance(is_data, bool) and not fields:
            return TableQuery(names or None, is_data)
    raise StorageError(
        'A query must be JSON of the form {"select_columns": ["name", ...], "last_row_is_data": true}. '
        "Either field may be left out."
    )
