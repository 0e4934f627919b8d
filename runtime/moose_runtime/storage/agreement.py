"""Which save of a secret counts, given what its three players hold, and who lacks it.

Workers ask this before every run on stored secrets, and clients to check a cluster.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from moose_runtime.errors import StorageError
from moose_runtime.protos.storage_pb2 import Holding, Stamp

Holdings = Mapping[str, Holding]  # by party

# For a party that has found a fault in its own storage, and does not know what the others hold.
REMEDY = "If the other two parties have it, `moose repair` rebuilds it from them."


class StorageFault(NamedTuple):
    """Something that is wrong with one party's storage."""

    party: str
    message: str
    is_repairable: bool  # from the other two parties

    def error(self) -> StorageError:
        return StorageError(self.message, party=self.party)


def listed(names: Iterable[str]) -> str:
    *most, last = sorted(names)
    return f"{', '.join(most)} and {last}" if most else last


def secret_name(key: str, model: str) -> str:
    return f"{key!r} of the model {model!r}" if model else repr(key)


def repairable(party: str, cause: str) -> StorageFault:
    return StorageFault(party, f"{cause} `moose repair {party}` rebuilds it from the other two parties.", True)


def holders(holdings: Holdings, stamp: Stamp) -> list[str]:
    return [party for party, holding in holdings.items() if stamp in (holding.current, holding.draft)]


def last_committed(holdings: Holdings) -> Stamp | None:
    """Return the latest save that any party has committed. All three had its shares on disk by then.

    Shares of format version 1 have no generation, so of those the one counts that most parties hold.
    """
    stamps = [holdings[party].current for party in sorted(holdings) if holdings[party].HasField("current")]
    return max(stamps, key=lambda stamp: (stamp.generation, len(holders(holdings, stamp))), default=None)


def _cause(what: str, holding: Holding, last: Stamp | None) -> str:
    if holding.damage:
        return f"Its share of {what} cannot be used. {holding.damage}"
    if not holding.HasField("current"):
        return f"Its share is gone: it has no stored secret {what}."
    differing = f"The parties' shares of {what} come from different saves"
    if last and holding.current.generation < last.generation:
        return f"{differing}, and this party's is out of date, as after a restore from an older backup."
    return f"{differing}."


def secret_faults(what: str, holdings: Holdings) -> list[StorageFault]:
    """Name each party that lacks its share of the last save. There is none if nobody has the secret at all."""
    last = last_committed(holdings)
    if last is None and not any(holding.damage for holding in holdings.values()):
        return []
    sound = holders(holdings, last) if last else []
    causes = {party: _cause(what, holdings[party], last) for party in sorted(holdings) if party not in sound}
    if len(sound) >= 2:
        return [repairable(party, cause) for party, cause in causes.items()]
    rest = f"Only {sound[0]} has a share of the last save" if sound else "No party has a sound share"
    remedy = f"{rest}, and a repair needs two. Restore a backup of {listed(causes)} that has it, or save it again."
    others = [holdings[party].current for party in causes]
    if sound and len(others) == 2 and others[0].tag and others[0] == others[1]:
        remedy += (
            f" If instead their value is the right one, and the share of {sound[0]} is from before the key was "
            f"deleted, delete that share and run `moose repair {sound[0]}`."
        )
    return [StorageFault(party, f"{cause} {remedy}", False) for party, cause in causes.items()]
