"""This module decides from what a secret's three players hold which save of it counts, and who lacks that save.

Workers ask this before every run on stored secrets, and clients to check a cluster.
"""

from __future__ import annotations

from collections.abc import Mapping

from moose_runtime.protos.storage_pb2 import Holding, Stamp
from moose_runtime.storage.faults import StorageFault, repairable
from moose_runtime.wording import joined

Holdings = Mapping[str, Holding]  # by party


def secret_name(key: str, model: str) -> str:
    """Return a secret as messages name it. `model` is empty unless the secret is a model's weight."""
    return f"{key!r} of the model {model!r}" if model else repr(key)


def _holders(holdings: Holdings, stamp: Stamp) -> list[str]:
    """Return the parties that have a share of this save, committed or as a draft."""
    return [party for party, holding in holdings.items() if stamp in (holding.current, holding.draft)]


def last_committed(holdings: Holdings) -> Stamp | None:
    """Return the latest save that any party has committed. All three had its shares on disk by then.

    Shares of format version 1 have no generation, so of those the one counts that most parties hold.
    """
    stamps = [holdings[party].current for party in sorted(holdings) if holdings[party].HasField("current")]
    return max(stamps, key=lambda stamp: (stamp.generation, len(_holders(holdings, stamp))), default=None)


def _cause(what: str, holding: Holding, last: Stamp | None) -> str:
    """Say why a party's holding is no share of the last save."""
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
    sound = _holders(holdings, last) if last else []
    causes = {party: _cause(what, holdings[party], last) for party in sorted(holdings) if party not in sound}
    if len(sound) >= 2:
        return [repairable(party, cause) for party, cause in causes.items()]
    rest = f"Only {sound[0]} has a share of the last save" if sound else "No party has a sound share"
    remedy = f"{rest}, and a repair needs two. Restore a backup of {joined(causes)} that has it, or save it again."
    others = [holdings[party].current for party in causes]
    # A party that has no share has an empty tag, and two such parties do not count as agreeing.
    others_agree = len(others) == 2 and others[0].tag and others[0] == others[1]
    if sound and others_agree:
        remedy += (
            f" If instead their value is the right one, and the share of {sound[0]} is from before the key was "
            f"deleted, delete that share and run `moose repair {sound[0]}`."
        )
    return [StorageFault(party, f"{cause} {remedy}", False) for party, cause in causes.items()]
