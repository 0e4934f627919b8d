"""Keeps what a party has approved, so that a later release can tell whether it still means the same.

Beside `policy.approved.json`, the folder `policy.approved` has a record for each digest, DIGEST.json. It holds the
program's manifest and logical graph in Base64, and who learns what as the party was told. The digest vouches for the
manifest, and the manifest for the graph. An empty file HASH.revoked marks a revoked program, so that an approval of it
from an earlier release is not carried over. `pending.json` lists, in the format of the approvals, those that an upgrade
has revoked and may still carry over. Workers do not read these files.
"""

from __future__ import annotations

import json
from base64 import b64decode, b64encode
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from moose_py.artifacts.program import Program, compile_program
from moose_py.compiler.target import Target
from moose_py.ir import proto
from moose_runtime import config
from moose_runtime.durable import replacing, sync
from moose_runtime.errors import MooseError
from moose_runtime.program import digest_of
from moose_runtime.protos.physical_pb2 import Manifest
from moose_runtime.worker import approvals
from moose_runtime.worker.approvals import Approval, Approvals

FORMAT_VERSION = 1

Source = tuple[bytes, str]  # the digest of a logical graph, and a target


def who_learns_what(program: Program) -> list[Any]:
    """List each disclosure as its host, the position of its node and its type: a form that no release changes."""
    positions = {node: position for position, node in enumerate(program.logical.nodes)}
    disclosures = program.disclosures_by_node.items()
    return sorted([each.host, positions[node], str(each.type)] for node, some in disclosures for each in some)


class ApprovedProgram(NamedTuple):
    """An approved program: enough to compile it again, and the disclosures that the party was shown."""

    manifest: bytes
    logical: bytes
    learned: list[Any] | None  # from `who_learns_what`; None if it is not known

    @classmethod
    def of(cls, program: Program) -> ApprovedProgram:
        """Return the record of a program as this release compiles it."""
        return cls(program.manifest, proto.to_bytes(program.logical), who_learns_what(program))

    @property
    def digest(self) -> str:
        return digest_of(self.manifest).hex()

    @property
    def source(self) -> Source:
        """Return the logical graph's digest and the target, which name a program under every release."""
        manifest = Manifest.FromString(self.manifest)
        return manifest.logical_digest, manifest.target

    def compiled(self) -> Program:
        """Compile the recorded graph for its target, under this release."""
        return compile_program(proto.from_bytes(self.logical), Target.from_text(self.source[1]))


class ApprovalRecords:
    """The folder of records that lies beside one file of approvals."""

    def __init__(self, approvals_file: Path) -> None:
        self._approvals_file, self.folder = approvals_file, approvals_file.with_suffix("")
        self._pending_file = self.folder / "pending.json"

    def digests(self) -> set[str]:
        """Return the digests that have a record, whole or damaged."""
        return {path.stem for path in self.folder.glob(f"{'[0-9a-f]' * 64}.json")}

    def get(self, digest: str) -> ApprovedProgram | None:
        """Return the record of a digest, or None if there is none or it is damaged."""
        try:
            fields = json.loads((self.folder / f"{digest}.json").read_bytes())
            record = ApprovedProgram(b64decode(fields["manifest"]), b64decode(fields["logical"]), fields["learned"])
            is_whole = record.digest == digest and proto.digest_of_bytes(record.logical) == record.source[0]
            return record if is_whole and fields["version"] == FORMAT_VERSION else None
        except (OSError, ValueError, KeyError, TypeError, RecursionError, DecodeError, MooseError):
            return None

    def add(self, record: ApprovedProgram) -> None:
        """Write a record durably, in place of any of the same digest."""
        encoded = {name: b64encode(getattr(record, name)).decode() for name in ("manifest", "logical")}
        with config.about(self.folder):
            self.folder.mkdir(exist_ok=True)
            with replacing(self.folder / f"{record.digest}.json") as file:
                file.write(json.dumps({"version": FORMAT_VERSION, "learned": record.learned, **encoded}).encode())
            sync(self.folder.parent)

    def remove_unapproved(self, sources: Collection[Source]) -> None:
        """Delete each record of these programs whose digest is neither approved nor pending any more.

        Those of other programs stay, since their approvals may have been lost and come back from a backup.
        """
        for digest in self.digests() - {digest for digest, _ in self.approved_or_pending()}:
            if (record := self.get(digest)) and record.source in sources:
                with config.about(self.folder):
                    (self.folder / f"{digest}.json").unlink()

    def _revocation_file(self, source: Source, model: str) -> Path:
        """Return the path of the empty file that marks a program as revoked."""
        return self.folder / f"{digest_of(json.dumps([source[0].hex(), source[1], model]).encode()).hex()}.revoked"

    def is_revoked(self, source: Source, model: str) -> bool:
        """Tell whether the party has revoked this program, under any release."""
        return self._revocation_file(source, model).exists()

    def set_revoked(self, source: Source, model: str, is_revoked: bool) -> None:
        """Mark a program as revoked under every release, or take the mark away."""
        with config.about(self.folder):
            self.folder.mkdir(exist_ok=True)
            if is_revoked:
                self._revocation_file(source, model).touch()
            else:
                self._revocation_file(source, model).unlink(missing_ok=True)
            sync(self.folder, self.folder.parent)

    def pending(self) -> Approvals:
        """Return the approvals that an upgrade has revoked, and has not yet been able to carry over."""
        return approvals.read(self._pending_file)

    def approved_or_pending(self) -> Approvals:
        """Return the approvals that are in force, together with the pending ones."""
        return self.pending() | approvals.read(self._approvals_file)

    def set_aside(self, old: Collection[Approval]) -> None:
        """Revoke approvals, and keep them as pending."""
        with config.about(self.folder):
            self.folder.mkdir(exist_ok=True)
            sync(self.folder.parent)
        approvals.record(self._pending_file, old)
        approvals.record(self._approvals_file, revoked=old)

    def replace(self, old: Collection[Approval], new: Collection[Approval] = ()) -> None:
        """Put new approvals in the place of old ones, whether those are in force or pending."""
        keys, pending = {each.key for each in new}, self.pending()
        approvals.record(self._approvals_file, new, [each for each in old if each.key not in keys])
        if settled := [each for each in (*old, *new) if each.key in pending]:
            approvals.record(self._pending_file, revoked=settled)
