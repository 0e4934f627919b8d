"""`moose upgrade` brings one party's approvals and storage to a new release.

It may be interrupted, and repeated.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from moose_py.cli.approval_upgrade import ApprovalsUpgrade
from moose_py.cli.live_versions import unusable_versions
from moose_py.cli.terminal import print_escaped
from moose_py.cli.workers import compile_kernels
from moose_py.deployment import old_versions
from moose_runtime import __version__
from moose_runtime.errors import ConfigurationError, StorageError
from moose_runtime.storage import FolderStorage, old_shares
from moose_runtime.storage.models.store import ModelStore
from moose_runtime.storage.shares.store import ShareStore
from moose_runtime.wording import counted, joined
from moose_runtime.worker import approvals
from moose_runtime.worker.policy import Policy
from moose_runtime.worker.settings import read_fields

_REPAIR = "Once the workers are up, `moose repair` rebuilds it from the other two parties."
_NEEDS_REPAIR = "To see them all, or to run `moose refresh`, takes `repair = true` in all three policies."


def _share_damage(shares: ShareStore) -> Iterator[str]:
    """Read every share whole, and yield a sentence for each that is damaged."""
    for key in sorted(shares.stored_keys()):
        where = f"{shares.scope}: " if shares.scope else ""
        try:
            if damage := shares.read(key, recheck=True).damage:
                yield f"{where}{damage} {_REPAIR}"
        except StorageError as error:
            yield f"{where}{error.message}"


def _check_storage(storage: FolderStorage) -> bool:
    """Read every share and model, and tell whether all are sound. Those of earlier releases open as they are."""
    storage.shares.clear_leftovers()
    store, faults = ModelStore(storage), list(_share_damage(storage.shares))
    for name in store.names():
        copy = store.copy_of(name, check_files=True)
        if copy.damage:
            faults.append(f"{copy.damage} {_REPAIR}")
        for version in store.sealed_versions(name):
            if version in copy.damaged_versions:
                damage = f"The manifest or graphs of version {version[:8]} of {name!r} are damaged or gone."
                faults.append(f"{damage} {_REPAIR}")
            else:
                faults += _share_damage(store.storage(name, version).shares)
    for fault in faults:
        print_escaped(fault)
    if not faults:
        contents = f"{counted(len(storage.shares.stored_keys()), 'secret')} and {counted(len(store.names()), 'model')}"
        print_escaped(f"{storage.folder} has {contents}, which this release reads as they are.")
    return not faults


def _order_refresh(storage: FolderStorage, knows_peers: bool) -> bool:
    """Have the worker refresh the shares that earlier releases saved, and tell whether it could be told to."""
    if not (count := len(old_shares.find(storage))):
        return True
    found = f"Earlier releases saved {counted(count, 'share')} here, and such a file alone can give its secret."
    if not knows_peers:
        print_escaped(f"{found} Once all three workers are up, run `moose refresh`. {_NEEDS_REPAIR}")
    else:
        print_escaped(f"{found} The workers refresh them once all three are up.")
        print_escaped(f"`moose status` lists those that are left. {_NEEDS_REPAIR}")
    try:
        old_shares.order_refresh(storage)
    except StorageError as error:
        print_escaped(error.message)
        return False
    return True


def _tell_old_versions(store: ModelStore) -> int:
    """Name the versions from release 0.1.0 that may publish too much, and return how many there are."""
    versions = [(name, version) for name in store.names() for version in store.sealed_versions(name)]
    found = list(old_versions.examine_all(versions, partial(old_versions.examine_stored, store)))
    for old in found:
        print_escaped(str(old))
    if found:
        print_escaped(old_versions.CURE)
    return len(found)


def _upgrade_approvals(policy: Path, store: ModelStore | None, files: Sequence[Path], yes: bool) -> tuple[bool, int]:
    """Carry a policy's approvals over. Return whether nothing is left to do, and how many programs are doubtful."""
    Policy.read(policy)  # a wrong path is refused before anything is written beside it
    if not os.access(policy.parent, os.W_OK):
        raise ConfigurationError(f"{policy.parent} is read-only. Give --policy with the copy that you edit.")
    compile_kernels()
    file = approvals.beside(policy)
    with approvals.locked(file):
        upgrade = ApprovalsUpgrade(file, yes)
        for path in files:
            upgrade.take_file(path)
        if store:
            upgrade.take_deployed(store)
        is_complete = upgrade.finish()
        for sentence in unusable_versions(store, policy) if store else ():
            is_complete = False
            print_escaped(sentence)
    return is_complete, upgrade.doubtful


def _verdict(is_complete: bool, doubtful_programs: int, old_models: int) -> str:
    """Return the command's last line."""
    warnings = []
    if doubtful_programs:
        warnings.append(f"{counted(doubtful_programs, 'approved program')} with doubtful points")
    if old_models:
        warnings.append(f"{counted(old_models, 'model version')} that may publish too much")
    if not is_complete:
        return "Some things are left to do; see above."
    if warnings:
        return f"The worker can start under moose-py {__version__}, but this party has {joined(warnings)}; see above."
    return f"This party is ready for moose-py {__version__}."


def run(config: Path | None, policy: Path | None, folder: Path | None, files: Sequence[Path], yes: bool) -> bool:
    """Upgrade one party, and tell whether nothing is left to do."""
    fields = read_fields(config, {"policy": policy, "storage": folder})
    policy, storage = fields.get("policy"), FolderStorage(fields["storage"]) if "storage" in fields else None
    if not (policy or storage):
        raise ConfigurationError(
            "Give --config with a worker's settings that name a policy or storage, or those flags."
        )
    if files and not policy:
        raise ConfigurationError("The worker has no policy, and so no approvals to carry over. Give --policy.")
    store = ModelStore(storage) if storage else None
    is_complete, doubtful_programs = True, 0
    if storage:
        is_complete &= _check_storage(storage)
        is_complete &= _order_refresh(storage, knows_peers=bool(fields.get("peers")))
    if policy:
        are_approvals_done, doubtful_programs = _upgrade_approvals(policy, store, files, yes)
        is_complete &= are_approvals_done
    old_models = _tell_old_versions(store) if store else 0
    print_escaped(_verdict(is_complete, doubtful_programs, old_models))
    return is_complete
