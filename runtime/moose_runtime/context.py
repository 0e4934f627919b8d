"""A run's context holds the state of one host's part in it. The executor hands it to effects."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from moose_runtime.errors import MooseError
from moose_runtime.storage import Storage
from moose_runtime.transaction import Transaction
from moose_runtime.transport.channel import Inbox, Outbox
from moose_runtime.values import Array


@dataclass
class RunContext:
    """The storage, arguments, links and outputs that one host's part in one run can reach."""

    storage: Storage
    arguments: Mapping[str, Array] = field(default_factory=dict)
    inboxes: dict[str, Inbox] = field(default_factory=dict)
    outboxes: dict[str, Outbox] = field(default_factory=dict)
    outputs: dict[str, Array] = field(default_factory=dict)
    error: MooseError | None = None
    transaction: Transaction = field(init=False, repr=False, compare=False)  # while a graph uses stored secrets

    def check(self) -> None:
        """Raise the error for which the run has been stopped, if it has."""
        if self.error:
            raise self.error

    def abort(self, error: MooseError) -> None:
        """Stop before the next instruction. Any thread may call this."""
        self.error = self.error or error
        for outbox in self.outboxes.values():
            outbox.close(error)
