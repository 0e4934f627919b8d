"""These are the ways to report that something is wrong with a party's storage."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from moose_runtime.errors import StorageError

# For a party that has found a fault in its own storage, and does not know what the others hold.
REMEDY = "If the other two parties have it, `moose repair` rebuilds it from them."


class StorageFault(NamedTuple):
    """Something that is wrong with one party's storage."""

    party: str
    message: str
    is_repairable: bool  # from the other two parties

    def error(self) -> StorageError:
        return StorageError(self.message, party=self.party)


def repairable(party: str, cause: str) -> StorageFault:
    """Return a fault that the other two parties can mend, with the command that has them do it."""
    return StorageFault(party, f"{cause} `moose repair {party}` rebuilds it from the other two parties.", True)


@contextmanager
def failing_as(message: str, remedy: str = "") -> Iterator[None]:
    """Turn an `OSError` inside the block into a `StorageError` of `message`, the system's reason and `remedy`."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"{message}: {error.strerror}. {remedy}".rstrip()) from None
