"""Finds the live versions of models that one party's approvals leave unusable, for `moose upgrade`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from moose_py.artifacts.approval_records import ApprovalRecords
from moose_py.artifacts.manifest import graph_digest
from moose_py.cli.approval_upgrade import TARGETS
from moose_py.deployment.labels import only_labels
from moose_py.errors import ModelError
from moose_py.ir import proto
from moose_py.ir.graph import Graph
from moose_runtime.errors import MooseError
from moose_runtime.storage.models.history import CONFIRMED, INHERITED, history_of
from moose_runtime.storage.models.store import MANIFEST, ModelStore
from moose_runtime.wording import joined
from moose_runtime.worker import approvals
from moose_runtime.worker.policy import Policy

_UNAPPROVED = (
    "No approval holds for its graphs. Give this command the plan that was approved for that version. Or else approve "
    "a new plan, and have the model's owner deploy it again once the workers are up."
)


def _live_version(store: ModelStore, name: str) -> str | None:
    """Return the live version, as far as one party's history can tell."""
    history = history_of(store.copy_of(name))
    entries = [entry for entry, standing in history.items() if standing in (CONFIRMED, INHERITED)]
    return max(entries).version if entries else None


class _Coverage:
    """A comparison of what a party's policy promises of its models with what its approvals allow."""

    def __init__(self, policy: Path) -> None:
        file = approvals.beside(policy)
        self._policy, self._records = Policy.read(policy), ApprovalRecords(file)
        in_force = approvals.read(file).values()
        self._models_with_labels = {approval.model for approval in in_force if approval.labels_only}
        self._approved = {  # each as its model, the digest of its logical graph, and that of a published graph
            (approval.model, record.source[0].hex(), published)
            for approval in in_force
            if approval.model and (record := self._records.get(approval.digest))
            for published in approval.graphs
        }

    def _obstacle(self, name: str, published: Graph, labels_only: bool) -> str | None:
        """Say what keeps a caller from a published graph, unless nothing does or the party has revoked its program."""
        try:
            needed = graph_digest(only_labels(published) if labels_only else published)
        except ModelError as error:  # it gives no labels, which matters only if the party has approved some
            return error.message if name in self._models_with_labels else None
        is_revoked = any(self._records.is_revoked((bytes.fromhex(needed), str(each)), name) for each in TARGETS)
        return None if is_revoked or (name, needed, graph_digest(published)) in self._approved else _UNAPPROVED

    def obstacles(self, name: str, graphs: Iterable[Graph]) -> dict[str, set[str]]:
        """Return each obstacle to the use of a model's graphs, with the identities whom it stops."""
        callers, found = defaultdict[bool, set[str]](set), defaultdict[str, set[str]](set)
        for identity, rights in self._policy.rights.items():
            if (grant := rights.grant(name)) and rights.needs_approval(grant):
                callers[grant.labels_only].add(identity)
        for graph in graphs:
            for labels_only, identities in callers.items():
                if obstacle := self._obstacle(name, graph, labels_only):
                    found[obstacle] |= identities
        return found


def unusable_versions(store: ModelStore, policy: Path) -> Iterator[str]:
    """Describe each live version that cannot serve someone whom the policy lets use it."""
    coverage = _Coverage(policy)
    for name in store.names():
        if not (version := _live_version(store, name)):
            continue
        files = [path for file, path in store.public_files(name, version).items() if file != MANIFEST]
        try:
            obstacles = coverage.obstacles(name, (proto.from_bytes(path.read_bytes()) for path in files))
        except MooseError as error:
            obstacles = {error.message: {"anyone"}}
        for obstacle, identities in obstacles.items():
            callers = joined(sorted(identities))
            yield f"The live version {version[:8]} of the model {name} cannot serve {callers}. {obstacle}"
