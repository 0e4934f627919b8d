"""Has the workers repair a party's storage, or refresh shares. moose_runtime/repair.py has the protocol.

Each item is a run and a transaction of its own, so both may be interrupted and repeated.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from moose_py.client.inventory import Finding, Inventory, Item
from moose_py.client.remote import GrpcMooseRuntime
from moose_runtime.errors import ConfigurationError, InputError, MooseError, RefusedError, StorageError
from moose_runtime.protos.storage_pb2 import Repair
from moose_runtime.storage.faults import StorageFault
from moose_runtime.storage.models.history import doubtful_activation

_MOST_ERRORS_SHOWN = 5


def _inventories(runtime: GrpcMooseRuntime) -> dict[GrpcMooseRuntime, Inventory]:
    """Return each lane's inventory, provided that every party lets the caller repair, and so has listed all it has."""
    lanes = map(runtime.on_lane, range(len(runtime.lanes)))
    inventories = {lane: Inventory(lane) for lane in lanes}
    if refusing := sorted({party for each in inventories.values() for party in each.refusing_repairs}):
        needed = f"It takes `repair = true` for {runtime.local} at {', '.join(refusing)}."
        raise RefusedError(
            f"This party's policy does not let shares be repaired or refreshed. {needed}", party=refusing[0]
        )
    return inventories


def _live_version_warning(finding: Finding, receiver: str) -> str:
    """Return a warning if the repair of a model may have changed which version is live, and otherwise ""."""
    if not finding.copies or not (entry := doubtful_activation(receiver, finding.copies)):
        return ""
    return (
        f" Version {entry.version[:8]} is live, though only {receiver} could have shown that its deploy or rollback "
        f"had finished. If another was in use, run `moose models rollback {finding.item.model} VERSION`."
    )


class _RepairQueue:
    """Runs repairs one after another. One that fails does not keep the others from running."""

    def __init__(self, verb: str) -> None:
        self._verb = verb  # "Repaired" or "Refreshed"
        self._errors: list[MooseError] = []

    def skip(self, finding: Finding, faults: Sequence[StorageFault]) -> None:
        """Note why an item is left as it is, for `raise_any_error`: it could not be checked, or it has `faults`."""
        if finding.unchecked:
            self._errors += [each.error() for each in finding.faults] or [StorageError(finding.unchecked)]
        else:
            self._errors += [each.error() for each in faults]

    def skip_incomplete(self, model: str, version: str) -> None:
        """Note a version whose shares may be missing at some party or still on their way, and so are not dealt anew."""
        message = (
            f"Version {version[:8]} of the model {model!r} is incomplete and was not refreshed, so old backups may "
            f"still fit its shares. Unless it is being deployed, run `moose models remove {model} {version[:8]}`."
        )
        self._errors.append(StorageError(message))

    def _run(self, lane: GrpcMooseRuntime, finding: Finding, receiver: str) -> bool:
        """Run the repair of one item, and return whether it succeeded."""
        request = Repair(item=finding.item.to_proto(), players=finding.players, receiver=receiver, type=finding.type)
        try:
            lane.run_repair(request)
        except (StorageError, RefusedError) as error:
            error.message = f"{error.message} So {finding.item} was left as it is."
            self._errors.append(error)
            return False
        return True

    def settle_drafts(self, lane: GrpcMooseRuntime, finding: Finding) -> None:
        """Have the players commit or delete the drafts that an interrupted save has left."""
        # A repair without a type deals no shares, so any player will do as its receiver.
        self._run(lane, finding._replace(type=None), finding.players[0])

    def run_all(self, lane: GrpcMooseRuntime, work: Sequence[tuple[Finding, str]]) -> Iterator[str]:
        """Run each finding with its receiver, and yield a sentence for each secret, model and version that is done."""
        where = f" on lane {lane.lane}" if len(lane.lanes) > 1 else ""
        left = Counter((finding.item.model, finding.item.version) for finding, _ in work)  # the items not yet done
        for finding, receiver in work:
            model, version, _ = finding.item
            if self._run(lane, finding, receiver):
                left[model, version] -= 1
                if not version:  # a model or a plain secret; a version's weights get one sentence, after the last
                    yield f"{self._verb} {finding.item}{where}.{_live_version_warning(finding, receiver)}"
                elif not left[model, version]:
                    yield f"{self._verb} the weights of version {version[:8]} of the model {model!r}{where}."

    def raise_any_error(self) -> None:
        """Raise the first error that was kept, with the next few added to its message."""
        if not self._errors:
            return
        first, *rest = {str(error): error for error in self._errors}.values()  # since lanes may have the same one
        first.message += "".join(f"\n{error}" for error in rest[: _MOST_ERRORS_SHOWN - 1])
        if len(rest) >= _MOST_ERRORS_SHOWN:
            first.message += f"\nOf {len(rest) + 1} errors, these are the first. Mend them, and repeat the command."
        raise first


def repair(runtime: GrpcMooseRuntime, party: str) -> Iterator[str]:
    """Rebuild what `party` lacks, and yield what has been done."""
    if party not in runtime.identities:
        raise ConfigurationError(f"{party} is not among the workers, {', '.join(runtime.identities)}.")
    queue = _RepairQueue("Repaired")
    for lane, inventory in _inventories(runtime).items():
        models = [item for item in inventory.items if not item.key]
        secrets = [item for item in inventory.items if item.key]
        for items in (models, secrets):  # in that order, since weights lie in their model's folder
            to_repair = []
            for finding in inventory.findings(items):
                if finding.players and party not in finding.players:
                    continue
                faults = [fault for fault in finding.faults if fault.party == party]
                queue.skip(finding, [fault for fault in faults if not fault.is_repairable])
                if any(fault.is_repairable for fault in faults):
                    to_repair.append((finding, party))
                elif finding.has_drafts and not finding.faults:
                    queue.settle_drafts(lane, finding)
            yield from queue.run_all(lane, to_repair)
    queue.raise_any_error()


def refresh(runtime: GrpcMooseRuntime, keys: Sequence[str], models: Sequence[str]) -> Iterator[str]:
    """Deal new shares of these secrets and models, or of all if none is named, and yield what has been done."""
    inventories, queue = _inventories(runtime), _RepairQueue("Refreshed")
    named = {*(Item(key=key) for key in keys), *(Item(name) for name in models)}
    if unknown := named.difference(*(inventory.items for inventory in inventories.values())):
        raise InputError(f"No worker has {min(unknown)}.")
    for lane, inventory in inventories.items():
        items = [item for item in inventory.items if not named or item in named or Item(item.model) in named]
        versions, to_refresh = inventory.versions({item.model for item in items if item.model}), []
        for finding in inventory.findings(items):
            if finding.faults or finding.unchecked:
                queue.skip(finding, finding.faults)
            elif not finding.item.key:  # a model has no shares itself, since its weights are items of their own
                for version, is_complete in versions[finding.item.model].items():
                    if not is_complete:
                        queue.skip_incomplete(finding.item.model, version)
            elif finding.type:
                to_refresh.append((finding, finding.players[0]))  # no share is lost, so any player may be the receiver
            elif finding.has_drafts:
                queue.settle_drafts(lane, finding)
        yield from queue.run_all(lane, to_refresh)
    queue.raise_any_error()
