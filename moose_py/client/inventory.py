"""Compares what the workers of one lane store, to find a party whose storage is out of date, damaged or gone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from moose_py.client.processes import parties_among
from moose_py.client.remote import GrpcMooseRuntime
from moose_runtime.errors import ConfigurationError
from moose_runtime.protos import worker_pb2 as pb
from moose_runtime.protos.storage_pb2 import SecretType, Stamp, StoredItem
from moose_runtime.storage.faults import StorageFault, repairable
from moose_runtime.storage.models.history import Copies, history_faults, sound_versions
from moose_runtime.storage.shares.agreement import last_committed, secret_faults, secret_name
from moose_runtime.wording import joined

States = Mapping[str, pb.InventoryReply.State]  # by party

_ITEMS_AT_ONCE = 256
_MOST_READINGS = 8  # of an item that keeps changing


class Item(NamedTuple):
    """A secret, a model, or a secret among the weights of one version of a model."""

    model: str = ""  # empty for a secret that belongs to no model
    version: str = ""
    key: str = ""  # empty for a model itself

    def to_proto(self) -> StoredItem:
        return StoredItem(**self._asdict())

    def __str__(self) -> str:
        return f"the secret {secret_name(self.key, self.model)}" if self.key else f"the model {self.model!r}"


class Finding(NamedTuple):
    """The state of one item, from comparing what its players hold."""

    item: Item
    players: Sequence[str]  # empty if no party has a sound share to tell them by
    faults: Sequence[StorageFault] = ()
    type: SecretType | None = None  # of a secret, for a caller who may repair it
    has_drafts: bool = False  # whether a save is under way, or was interrupted
    unchecked: str = ""  # why the players' shares could not be compared, if they could not
    copies: Copies | None = None  # of a model
    needs_refresh: bool = False  # whether some player's share is one that an earlier release saved
    old_versions: Sequence[str] = ()  # of a model, those that release 0.1.0 deployed


def _judge_secret(item: Item, states: States) -> Finding:
    """Find the players that cannot read a secret, or lack their share of its last save."""
    holdings = {party: state.secret for party, state in states.items() if state.HasField("secret")}
    drafts = [holding.draft for holding in holdings.values() if holding.HasField("draft")]
    last = last_committed(holdings)
    stamp = last or (drafts[0] if drafts else Stamp())  # a secret whose first save was interrupted has only drafts
    players = list(stamp.players)
    is_old = any(holding.needs_refresh for holding in holdings.values())
    errors = {party: state.error for party, state in states.items() if state.error}
    if unreadable := [party for party in errors if party in players or not players]:
        faults = [StorageFault(party, f"It cannot read {item}. {errors[party]}", False) for party in unreadable]
        return Finding(item, players, faults, unchecked=f"{joined(sorted(unreadable))} cannot read {item}.")
    # A player says nothing if the cluster lacks it, or if its policy keeps the secret from this caller.
    if absent := set(players) - holdings.keys():
        reason = f"{joined(sorted(absent))} must be among the cluster's workers for {item} to be checked."
        return Finding(item, players, unchecked=reason, needs_refresh=is_old)
    concerned = players or [party for party, holding in holdings.items() if holding.damage]
    faults = secret_faults(secret_name(item.key, item.model), {party: holdings[party] for party in concerned})
    types = (state.type for state in states.values() if state.secret.current == last and state.HasField("type"))
    return Finding(item, players, faults, next(types, None), bool(drafts), needs_refresh=is_old)


def _judge_model(item: Item, states: States, parties: Sequence[str]) -> Finding:
    """Find the parties whose history of a model differs, or whose files of some version are damaged."""
    old_versions = list(dict.fromkeys(version for state in states.values() for version in state.old_versions))
    if not parties or not all(states[party].HasField("model") for party in parties):
        reason = f"The cluster must have all three parties of {item}."
        return Finding(item, parties, unchecked=reason, old_versions=old_versions)
    copies = {party: states[party].model for party in parties}
    faults = history_faults(item.model, copies)
    for party, copy in copies.items():
        for version in copy.damaged_versions:
            cause = f"Its manifest or graphs of version {version[:8]} of the model {item.model!r} are damaged or gone."
            if any(version in sound_versions(other) for other in copies.values()):
                faults.append(repairable(party, cause))
            else:
                remedy = "No party has sound ones. Restore them, or remove that version."
                faults.append(StorageFault(party, f"{cause} {remedy}", False))
    return Finding(item, parties, faults, copies=copies, old_versions=old_versions)


class Inventory:
    """The items that the caller may use on one lane, as its workers list them."""

    def __init__(self, lane: GrpcMooseRuntime) -> None:
        self._lane = lane
        self._model_parties: Sequence[str] = ()
        with suppress(ConfigurationError):  # a cluster without three such parties has no models
            self._model_parties = parties_among(lane.identities)
        self.refusing_repairs: list[str] = []  # the parties whose policies do not let this caller repair
        self.items = sorted({item for host in lane.identities for item in self._list(host)})

    def _list(self, host: str) -> list[Item]:
        """Return a worker's items, page by page, and note whether it refuses this caller repairs."""
        items, after = list[Item](), StoredItem()
        while (reply := self._lane.ask_about_storage(pb.InventoryRequest(host=host, list_after=after))).items:
            items += (Item(each.model, each.version, each.key) for each in reply.items)
            after = reply.items[-1]
        if not reply.may_repair:
            self.refusing_repairs.append(host)
        return items

    def _read(self, items: Sequence[Item]) -> Mapping[Item, States]:
        """Ask every worker for its state of each item."""
        states: dict[Item, dict[str, pb.InventoryReply.State]] = {item: {} for item in items}
        for start in range(0, len(items), _ITEMS_AT_ONCE):
            some = items[start : start + _ITEMS_AT_ONCE]
            check = pb.InventoryRequest.Items(items=[item.to_proto() for item in some])
            for host in self._lane.identities:
                reply = self._lane.ask_about_storage(pb.InventoryRequest(host=host, check=check))
                for item, state in zip(some, reply.states, strict=True):
                    states[item][host] = state
        return states

    def _settled_findings(self, items: Sequence[Item]) -> list[Finding]:
        """Judge each item, and read it again until it has no fault or reads the same twice.

        Workers are asked in turn, so a difference may come from a save meanwhile. Only one that lasts is a fault.
        """
        findings: dict[Item, Finding] = {}
        earlier: dict[Item, States] = {}
        for _ in range(_MOST_READINGS):
            doubtful = {}  # the items whose faults do not count until the next reading finds the same states
            for item, states in self._read(items).items():
                finding = _judge_secret(item, states) if item.key else _judge_model(item, states, self._model_parties)
                if finding.faults and states != earlier.get(item):
                    doubtful[item], finding = states, finding._replace(faults=())
                findings[item] = finding
            earlier, items = doubtful, list(doubtful)
        return [findings[item] for item in sorted(findings)]

    def versions(self, models: set[str]) -> dict[str, dict[str, bool]]:
        """Return, by model, each version that any party has, and whether all three histories have it."""
        found = {name: dict[str, bool]() for name in models}
        for item, states in self._read([Item(name) for name in models] if self._model_parties else []).items():
            copies = [states[party].model for party in self._model_parties]
            complete = set.intersection(*({entry.version for entry in copy.history} for copy in copies))
            found[item.model] = {version: version in complete for copy in copies for version in copy.versions}
        return found

    def findings(self, items: Sequence[Item]) -> list[Finding]:
        """Check these items.

        Weights count only in a version that all three histories have. Any other version is being deployed or removed,
        or else the check of its model reports it.
        """
        versions = self.versions({item.model for item in items if item.version})
        counting = [item for item in items if not item.version or versions[item.model].get(item.version)]
        return self._settled_findings(counting)


def find_faults(lane: GrpcMooseRuntime) -> list[StorageFault]:
    """Return the faults of all items that the caller may use on a lane."""
    inventory = Inventory(lane)
    return [fault for finding in inventory.findings(inventory.items) for fault in finding.faults]
