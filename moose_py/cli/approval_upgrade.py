"""Carries one party's approvals over to a new release.

Each approved program is compiled and verified again, and its new digest replaces the old. An approval that cannot be
carried over is revoked all the same, and kept as pending in case its file turns up or the party agrees later.

Every step writes a record before the approval that needs it, and replaces each file whole. So the work may be
interrupted at any moment, and repeated.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import NamedTuple

from moose_py.analysis.disclosures.listing import DISCLOSURES_VERSION
from moose_py.artifacts import plan_file
from moose_py.artifacts.approval_records import ApprovalRecords, ApprovedProgram, Source, who_learns_what
from moose_py.artifacts.manifest import ModelManifest, graph_digest
from moose_py.artifacts.program import Program, compile_program
from moose_py.artifacts.program_file import ProgramSections
from moose_py.cli import approve
from moose_py.cli.approval_text import doubts_of, text_of
from moose_py.cli.approve import (
    NEW_PLAN,
    PublishedGraphs,
    approval_of,
    with_earlier_classes,
    with_earlier_notes,
    with_graphs,
)
from moose_py.cli.terminal import confirmed, print_escaped
from moose_py.compiler.target import NETWORKS, ROUNDINGS, Target
from moose_py.deployment.labels import client_graphs
from moose_py.ir import proto
from moose_py.ir.graph import Graph
from moose_runtime.durable import clear_partial_files
from moose_runtime.errors import MooseError
from moose_runtime.storage.models.store import MANIFEST, ModelStore
from moose_runtime.wording import counted
from moose_runtime.worker import approvals
from moose_runtime.worker.approvals import DEFAULT_CLASSES, Approval

# The default comes first.
TARGETS = [Target.from_text(f"rounding={each} network={network}") for each, network in product(ROUNDINGS, NETWORKS)]


def _named(approval: Approval) -> str:
    """Name an approved program by its digest, its model and its file."""
    model = f" of the model {approval.model}" if approval.model else ""
    return f"the program {approval.digest[:12]}{model} ({approval.note})"


def _as_first_approved(manifest: bytes, logical: bytes, program: Program) -> ApprovedProgram:
    """Return the record that release 0.1.0 would have kept.

    What that release said of who learns what is known only while `DISCLOSURES_VERSION` is still 1.
    """
    return ApprovedProgram(manifest, logical, who_learns_what(program) if DISCLOSURES_VERSION == 1 else None)


def _allows_no_more(new: Approval, old: Approval) -> bool:
    """Tell whether the new approval is for as many rows, and admits no labels-only caller that the old one did not."""
    return new.rows == old.rows and (old.labels_only or not new.labels_only)


def _published_graphs(store: ModelStore, name: str) -> Iterator[Graph]:
    """Yield each graph of the model's versions, once."""
    seen = set[bytes]()
    for version in store.sealed_versions(name):
        for file, path in store.public_files(name, version).items():
            if file != MANIFEST and (data := path.read_bytes()) not in seen:
                seen.add(data)
                yield proto.from_bytes(data)


class _Proposal(NamedTuple):
    """A program, with the approval that it would get."""

    program: Program
    approval: Approval


class ApprovalsUpgrade:
    """The upgrade of one file of approvals.

    `take_file` and `take_deployed` look for the programs of approvals that hold only a digest. `finish` then carries
    over all that it can.
    """

    def __init__(self, file: Path, yes: bool) -> None:
        self._file, self._records, self._yes = file, ApprovalRecords(file), yes
        self._known = self._records.approved_or_pending()
        # The approvals that hold only a digest, since no record has their program.
        self._unrecorded = {each for each in self._known.values() if not self._records.get(each.digest)}
        # An approval that is inherited from release 0.1.0 does not say for which published graphs it holds.
        self._published = PublishedGraphs()
        self._deployed: dict[str, list[_Proposal]] = {}  # by model, the stored graphs that match no approval
        self._columns = defaultdict[tuple[str, str], set[tuple[str, ...]]](set)  # by model and published graph
        self._is_complete = True
        self.doubtful = 0  # how many of the programs that were carried over without a question have doubts
        clear_partial_files(file.parent, self._records.folder)
        if not file.exists() and self._records.digests():
            self._leave_undone(
                f"{file} is missing, though {self._records.folder} has records of approvals. Restore it from a "
                "backup, or approve the programs again. To approve none of them, delete that folder."
            )

    def _leave_undone(self, reason: str) -> None:
        """Report something that is left for the operator to do, which makes the command exit with status 1."""
        self._is_complete = False
        print_escaped(reason)

    def _record_if_approved(self, program: Program, model: str, stored: ProgramSections | None = None) -> bool:
        """Tell whether a program was approved, as compiled now or as `stored` in a file, and add a missing record."""
        records = [_as_first_approved(program.manifest, proto.to_bytes(program.logical), program)]
        if stored:
            records.append(_as_first_approved(stored.manifest, stored.logical, program))
        for record in records:
            if (approval := self._known.get((record.digest, model))) in self._unrecorded:
                self._records.add(record)
                self._unrecorded.discard(approval)
        return any((record.digest, model) in self._known for record in records)

    def take_file(self, path: Path) -> None:
        """Take what was approved from a program file or a plan, whose digests show that it is the same."""
        try:
            model, opened = approve.read_programs(path)
        except MooseError as error:
            self._leave_undone(error.message)
            return
        if model:
            for _, program in opened:
                self._published.add(program.logical)
                self._columns[model, graph_digest(program.logical)].add(tuple(plan_file.columns(path)))
        if unapproved := sum(not self._record_if_approved(program, model, stored) for stored, program in opened):
            print_escaped(
                f"{path.name} has {counted(unapproved, 'program')} that this party has not approved. That stays so."
            )

    def take_deployed(self, store: ModelStore) -> None:
        """Look among the models in this party's storage for the programs of inherited or unrecorded approvals."""
        for name in {each.model for each in self._known.values()} & set(store.names()):
            self._take_columns(store, name)
        models = {each.model for each in self._known.values() if each.inherited or each in self._unrecorded}
        for name in sorted(models & set(store.names())):
            try:
                for published in _published_graphs(store, name):
                    self._published.add(published)
                    for graph in client_graphs(published):
                        self._take_graph(graph, name)
            except MooseError as error:
                self._leave_undone(f"The graphs of the model {name} cannot be used: {error.message}")

    def _take_columns(self, store: ModelStore, name: str) -> None:
        """Note the names that each stored version of a model gives to its columns."""
        for version in store.sealed_versions(name):
            with suppress(MooseError, KeyError):  # damage is reported with the check of the storage
                manifest = ModelManifest.from_bytes(store.public_files(name, version)[MANIFEST].read_bytes())
                for digest in manifest.graphs.values():
                    self._columns[name, digest].add(tuple(manifest.interface.client.columns or ()))

    def _columns_of(self, proposals: Sequence[_Proposal]) -> Sequence[str]:
        """Return the columns of the plans and versions that these programs belong to, unless those disagree."""
        graphs = [(each.approval.model, digest) for each in proposals for digest in each.approval.graphs]
        found = {columns for graph in graphs for columns in self._columns[graph] if columns}
        return found.pop() if len(found) == 1 else ()

    def _unrecorded_like(self, model: str, graph: Graph) -> set[Approval]:
        """Return the model's approvals that have no record, and are for as many rows as this graph takes."""
        rows = {node.type.shape[:1] for node in graph.named("argument").values()}
        return {each for each in self._unrecorded if each.model == model and rows == {(each.rows,)}}

    def _take_graph(self, graph: Graph, name: str) -> None:
        """Keep a record for each approval that this graph compiles to. If there is none, note it to ask about."""
        programs, is_approved = list[Program](), False
        for target in TARGETS:  # a digest does not tell its target, so each is tried while some approval may match
            if self._unrecorded_like(name, graph):
                programs.append(compile_program(graph, target))
                is_approved |= self._record_if_approved(programs[-1], name)
        is_revoked = any(self._records.is_revoked(ApprovedProgram.of(each).source, name) for each in programs)
        if programs and not (is_approved or is_revoked):
            proposal = _Proposal(programs[0], approval_of(programs[0], name, "from storage"))
            self._deployed.setdefault(name, []).append(proposal)

    def _replace(self, old: Sequence[Approval], new: Sequence[_Proposal] = ()) -> None:
        """Revoke the old approvals and put the new in force, each after its record is written."""
        for proposal in new:
            self._records.add(ApprovedProgram.of(proposal.program))
        self._records.replace(old, [each.approval for each in new])
        self._unrecorded.difference_update(old)

    def _set_aside(self, old: Sequence[Approval]) -> None:
        """Revoke those of these approvals that are in force, and keep them as pending."""
        approved = approvals.read(self._file)
        if in_force := [each for each in old if each.key in approved]:
            self._records.set_aside(in_force)

    def _ask(self, why: str, proposals: Sequence[_Proposal], yes: bool) -> bool:
        """Show the programs as `moose approve` does, and tell whether the party agrees to them."""
        print_escaped(why)
        print(text_of(proposals, columns=self._columns_of(proposals)))
        return yes or (sys.stdin.isatty() and confirmed(f"Approve {counted(len(proposals), 'program')}?"))

    def _carry_over(self) -> None:
        """Approve what each recorded program now compiles to, if it means the same or the party agrees."""
        groups = defaultdict[tuple[Source, str], dict[Approval, ApprovedProgram]](dict)
        for approval in self._known.values():
            if record := self._records.get(approval.digest):
                groups[record.source, approval.model][approval] = record
                if approval.model:
                    with suppress(MooseError):  # which is reported when the program is compiled
                        self._published.add(proto.from_bytes(record.logical))
        for (source, model), group in groups.items():
            if self._records.is_revoked(source, model):
                self._replace(list(group))
                print_escaped(
                    f"Revoked {_named([*group][-1])}, since this party has revoked the same under another digest."
                )
            else:
                self._carry_group(group)
        self._records.remove_unapproved({source for source, _ in groups})

    def _carry_group(self, records: dict[Approval, ApprovedProgram]) -> None:
        """Replace the approvals of one logical graph and target, under one release or several, by a current one."""
        group = list(records)
        old = group[-1]  # any of the records would compile to the same program
        try:
            program = records[old].compiled()
            new, learned = approval_of(program, old.model, old.note), who_learns_what(program)
        except MooseError as error:
            self._set_aside(group)
            self._leave_undone(f"Revoked {_named(old)}, which this release cannot carry over: {error.message}")
            return
        for each in group:
            graphs = self._published.sources_of(program) if each.inherited and each.model else each.graphs
            new = with_graphs(new, graphs)
        new = with_earlier_notes(with_earlier_classes(new, group), group)
        proposals = [_Proposal(program, new)]
        if any(records[each].learned == learned and _allows_no_more(new, each) for each in group):
            if group != [new] or new.key not in approvals.read(self._file):  # otherwise it is up to date already
                self._replace(group, proposals)
                self._tell_carried(group, program, new)
        elif self._ask(f"Under this release, who learns what has changed in {_named(old)}.", proposals, self._yes):
            self._replace(group, proposals)
        else:
            self._decline(group, new)

    def _tell_carried(self, group: Sequence[Approval], program: Program, new: Approval) -> None:
        """Report an approval that was carried over without a question, with all that its party should look at."""
        old = next((each for each in group if each.digest != new.digest), group[0])
        digests = f" over to {new.digest[:12]}, and revoked the old digest" if old.digest != new.digest else " over"
        print_escaped(
            f"Carried {_named(old)}{digests}. It is verified, and its graph and who learns what are unchanged."
        )
        if old.labels_only and not new.labels_only:
            print_escaped("  It gives more than one label for each row, so labels-only callers can no longer run it.")
        if new.predates_classes:
            print_escaped(
                f"  A row gets one of {new.answers:,} labels, and the default for `classes` is {DEFAULT_CLASSES:,}. "
                "Its labels-only callers keep them all, unless the policy states `classes`."
            )
        if doubts := doubts_of(program, new):
            self.doubtful += 1
            print(f"  It has doubtful points, which may not have been shown when it was approved:\n{doubts}")
            print_escaped(f"  To take it back, run `moose approve --revoke {new.digest[:12]} --policy POLICY`.")

    def _decline(self, group: Sequence[Approval], new: Approval) -> None:
        """Set aside a group that the party has not accepted. One with the new digest stays, unless inherited."""
        standing = approvals.read(self._file).get(new.key)
        stays = standing is not None and not standing.inherited
        self._set_aside([each for each in group if not (stays and each.key == new.key)])
        if stays:
            self._leave_undone(
                "It stays approved, since its digest is the same. Add --yes to accept the above, or take it back with "
                f"`moose approve --revoke {new.digest[:12]}`."
            )
        else:
            self._leave_undone("Not approved, and its old digest is revoked. Run this at a terminal, or add --yes.")

    def _ask_about_deployed(self, name: str, found: Sequence[_Proposal]) -> None:
        """Ask about graphs from storage. `--yes` does not cover them, since nothing shows that they were approved."""
        proposals = dict[str, _Proposal]()
        for program, approval in found:
            if earlier := self._unrecorded_like(name, program.logical):
                approval = with_earlier_classes(with_graphs(approval, self._published.sources_of(program)), earlier)
                proposals[approval.digest] = _Proposal(program, approval)
        if not proposals:
            return
        replaced = sorted(
            {old for each in proposals.values() for old in self._unrecorded_like(name, each.program.logical)}
        )
        why = (
            f"The approvals of the model {name} hold only digests. The programs below are from this party's storage, "
            "as the model's deployer sent them, and may never have been approved. So judge them as new ones. They are "
            "compiled for the default target, and would take the place of "
            f"{', '.join(f'{each.digest[:12]} ({each.note})' for each in replaced)}."
        )
        if self._ask(why, list(proposals.values()), yes=False):
            self._replace(replaced, list(proposals.values()))
        else:
            self._leave_undone(
                "Not approved, and --yes does not cover them. Give the plan that was approved, or run this at a "
                f"terminal. {NEW_PLAN}"
            )

    def finish(self) -> bool:
        """Carry over what can be, revoke the rest, and tell whether nothing is left to do."""
        self._carry_over()
        self._set_aside(sorted(self._unrecorded))
        for name, found in self._deployed.items():
            self._ask_about_deployed(name, found)
        for approval in sorted(self._unrecorded):
            self._leave_undone(
                f"Revoked {_named(approval)}, of which only the digest is known. Give its file to this command to "
                f"carry it over, or give it up with `moose approve --revoke {approval.digest[:12]}`."
            )
        print_escaped(
            f"{self._file} has {counted(len(approvals.read(self._file)), 'approval')}, each of a verified program."
        )
        return self._is_complete
