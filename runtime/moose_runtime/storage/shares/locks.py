"""These readers-writer locks guard one party's stored secrets.

A run holds its locks at all three players before it starts at any, so saves of a secret happen in one order
everywhere, and no load overlaps one. A run takes all its locks at one party in a single step, and waits for the parties
in the order of their names (see worker/admission.py), so runs cannot deadlock.
"""

from __future__ import annotations

import fcntl
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from moose_runtime.errors import StorageError

_POLL_SECONDS = 0.02


@dataclass(eq=False)
class Claim:
    """The names that one run reads and writes."""

    reads: frozenset[str]
    writes: frozenset[str]
    is_granted: bool = False

    def conflicts_with(self, other: Claim) -> bool:
        return bool(self.writes & other.writes or self.writes & other.reads or self.reads & other.writes)


class Locks:
    """One party's locks. Claims that conflict are granted in the order of arrival, so loads cannot starve a save.

    Other processes may use the same storage folder. They are kept out by a lock on `file`, which is held for as long as
    any claim is granted here.
    """

    def __init__(self, file: Path | None) -> None:
        self._file = file
        self._descriptor: int | None = None
        self._claims: list[Claim] = []
        self._changed = threading.Condition()

    @property
    def waiting(self) -> int:
        """Count the claims that are not yet granted."""
        return len([each for each in self._claims if not each.is_granted])

    def acquire(self, claim: Claim, while_waiting: Callable[[], object]) -> None:
        """Return once the claim is granted. Until then, `while_waiting` is called often, and raises to give up."""
        with self._changed:
            self._claims.append(claim)
            try:
                while not self._can_grant(claim):
                    while_waiting()
                    self._changed.wait(_POLL_SECONDS)
            except BaseException:
                self.release(claim)
                raise
            claim.is_granted = True

    def release(self, claim: Claim) -> None:
        """Give a claim up. This may be called any number of times."""
        with self._changed:
            if claim in self._claims:
                self._claims.remove(claim)
                if self._descriptor is not None and not any(each.is_granted for each in self._claims):
                    fcntl.flock(self._descriptor, fcntl.LOCK_UN)  # since a forked child may have the descriptor too
                    os.close(self._descriptor)
                    self._descriptor = None
                self._changed.notify_all()

    def _can_grant(self, claim: Claim) -> bool:
        """Say whether no earlier claim and no other process is in the way. If so, the file is now locked."""
        earlier = self._claims[: self._claims.index(claim)]
        if any(map(claim.conflicts_with, earlier)):
            return False
        try:
            self._lock_file()
        except BlockingIOError:
            return False
        except OSError as error:
            if claim.writes:  # a folder that is read-only can still be loaded from
                raise StorageError(f"The storage folder cannot be locked for a save: {error.strerror}.") from None
        return True

    def _lock_file(self) -> None:
        """Lock the file unless that is done already. Raise `BlockingIOError` if another process has it."""
        if self._file is not None and self._descriptor is None:
            descriptor = os.open(self._file, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                os.close(descriptor)
                raise
            self._descriptor = descriptor
