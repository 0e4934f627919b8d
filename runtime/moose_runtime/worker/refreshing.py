"""Workers refresh the shares that earlier releases saved, once `moose upgrade` has ordered it.

A secret's first player launches the same run as `moose refresh` does, which is a transaction. If that is interrupted
after the first player's commit, another player is left with its old share and a draft, and launches a run that settles
it. So whoever stops at whichever step, the work goes on at the next start.
"""

from __future__ import annotations

import logging
import threading
from contextlib import suppress

from moose_runtime.errors import MooseError, ReleaseError
from moose_runtime.launch import Launcher
from moose_runtime.protos.storage_pb2 import Repair, StoredItem
from moose_runtime.repair import repair_program
from moose_runtime.storage import FolderStorage, old_shares
from moose_runtime.storage.shares.agreement import secret_name
from moose_runtime.storage.shares.store import StoredShare
from moose_runtime.transport.addresses import own_address
from moose_runtime.worker.party import Party

log = logging.getLogger("moose")

_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 5
_LONGEST_PAUSE_AFTER_FAILURE = 600  # since such a failure lasts until someone mends it
_RUN_SECONDS = 3600


def _stored(party: Party, item: StoredItem) -> StoredShare:
    """Return this party's share of an item and any draft of it, or nothing if its model's version cannot be used."""
    store = party.shares_of(item)
    return store.read(item.key) if store else StoredShare()


def is_refresh_by_a_player(party: Party, caller: str | None, repair: Repair) -> bool:
    """Say whether one of a secret's own players asks to refresh its old shares, or to settle their drafts.

    That needs no right in the policy, since it changes no value, tells the caller nothing, and deals new shares once.
    """
    if not repair.item.key or caller not in repair.players:
        return False
    with suppress(MooseError):
        if (share := _stored(party, repair.item).current) and share.players == tuple(repair.players):
            return share.needs_refresh or not repair.HasField("type")  # a repair without a type only settles drafts
    return False


class Refresher:
    """A thread that waits for the order, and then keeps trying until this party has no old share."""

    def __init__(self, party: Party, storage: FolderStorage, address: str) -> None:
        self._party, self._storage, self._own_address = party, storage, own_address(address)
        self._stopping = threading.Event()
        self._logged: set[str] = set()
        self._thread = threading.Thread(target=self._await_orders, name="moose-refresh", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Launch no further run. One that is under way ends with the worker's other runs."""
        self._stopping.set()

    def join(self, seconds: float) -> None:
        self._thread.join(seconds)

    def _await_orders(self) -> None:
        """Look for the file that orders a refresh, and delete it once the refresh is done."""
        order = old_shares.order_file(self._storage)
        while not self._stopping.is_set():
            try:
                if self._party.peers() and order.exists() and self._refresh_until_done():
                    order.unlink()
                    self._party.audit.record("old shares refreshed")
            except OSError as error:
                self._log_once(f"old shares cannot be refreshed: {error.strerror}.")
            self._stopping.wait(self._party.tuning.refresh_poll_seconds)

    def _refresh_until_done(self) -> bool:
        """Try again and again, with growing pauses, until no old share is left. Returns false if the worker stops."""
        left, pause = old_shares.find(self._storage), _FIRST_PAUSE_SECONDS
        while True:
            left, has_failed = self._refresh_all(left)
            if not left:
                return True
            pause = min(2 * pause, _LONGEST_PAUSE_AFTER_FAILURE if has_failed else _LONGEST_PAUSE_SECONDS)
            if self._stopping.wait(pause):
                return False

    def _log_once(self, message: str) -> None:
        if message not in self._logged:
            self._logged.add(message)
            log.warning("%s", message)

    def _refresh_all(self, items: list[StoredItem]) -> tuple[list[StoredItem], bool]:
        """Try each item. Return those that are still old, and whether one has failed in a way that will not pass."""
        left, has_failed = [], False
        absent: set[str | None] = set()  # the parties that are not asked again in this pass
        for item in items:
            try:
                if self._stopping.is_set() or not self._refresh(item, absent):
                    left.append(item)
            except MooseError as error:
                left.append(item)
                if error.retryable or isinstance(error, ReleaseError):  # which passes with an upgrade
                    absent.add(error.party)
                else:
                    has_failed = True
                    self._log_once(f"{secret_name(item.key, item.model)} is not refreshed yet: {error}")
        return left, has_failed

    def _refresh(self, item: StoredItem, absent: set[str | None]) -> bool:
        """Do this party's part for one secret, unless a player is `absent`, and say whether its share is new.

        The first player deals new shares. Another launches a run only if it is left with a draft, and gives no `type`,
        so that the run just settles that. It learns in the next pass whether its share is new.
        """
        party, stored = self._party, _stored(self._party, item)
        if not (share := stored.current) or not share.needs_refresh:
            return True
        is_first = share.players[0] == party.name
        if not (is_first or stored.has_draft) or not absent.isdisjoint(share.players):
            return False
        addresses = {**party.peers(), party.name: self._own_address}
        if unknown := set(share.players) - addresses.keys():
            raise MooseError(f"The worker has no address for {min(unknown)[:128]}, which belongs in its [peers].")
        repair = Repair(item=item, players=share.players, receiver=party.name, type=share.type if is_first else None)
        workers = {host: addresses[host] for host in share.players}
        Launcher(party.dialer, workers, repair=repair).run(repair_program(repair), timeout=_RUN_SECONDS)
        return is_first
