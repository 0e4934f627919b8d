"""Control messages between the hosts of a run, on the same channels as its data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from moose_runtime.errors import ProgramError
from moose_runtime.protos.worker_pb2 import PeerMessage, WorkerMessage
from moose_runtime.transport.channel import Inbox, Outbox
from moose_runtime.transport.grpc import rpc


class Peers(NamedTuple):
    """The other hosts of a run, by name, as partners for the control messages of a commit or a repair."""

    inboxes: Mapping[str, Inbox]
    outboxes: Mapping[str, Outbox]

    def send(self, receivers: Iterable[str], message: PeerMessage) -> None:
        """Send the same message to each receiver."""
        data = WorkerMessage(peer=message).SerializeToString()
        for receiver in receivers:
            self.outboxes[receiver].send_control(data)

    def receive(self, sender: str, kind: str) -> PeerMessage:
        """Wait for the sender's next message, which must be of this kind."""
        message = rpc.parse(WorkerMessage, self.inboxes[sender].receive_control()).peer
        if message.WhichOneof("kind") != kind:
            raise ProgramError(f"This party did not send `{kind}` when it was due.", party=sender)
        return message
