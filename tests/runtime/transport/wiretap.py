"""A TCP proxy that counts payload by reading HTTP/2 and gRPC frames itself."""

import socket
import threading
from collections import defaultdict
from contextlib import suppress

from moose_runtime.protos.worker_pb2 import Batch, CallerMessage

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


def _messages(data):
    """For each HTTP/2 stream, its gRPC messages."""
    streams, at = defaultdict(bytearray), 0
    while at < len(data):
        size, kind, stream = int.from_bytes(data[at : at + 3]), data[at + 3], int.from_bytes(data[at + 5 : at + 9])
        if kind == 0:
            streams[stream] += data[at + 9 : at + 9 + size]
        at += 9 + size
    for body in streams.values():
        messages, at = [], 0
        while at < len(body):
            size = int.from_bytes(body[at + 1 : at + 5])
            message = bytes(body[at + 5 : at + 5 + size])
            messages += Batch.FromString(message).messages if message[:1] == b"\x7a" else [message]
            at += 5 + size
        yield messages


class Wiretap:
    def __init__(self, address, host="127.0.0.1"):
        self._port = int(address.rpartition(":")[2])
        self._listener = socket.create_server((host, 0))
        self.address = f"{host}:{self._listener.getsockname()[1]}"
        self.inbound, self.outbound = [], []
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while self._listener.fileno() >= 0:
            with suppress(OSError):
                with self._listener.accept()[0] as accepted:
                    far, near = socket.create_connection(("127.0.0.1", self._port)), accepted.dup()
                for source, destination, records in ((near, far, self.inbound), (far, near, self.outbound)):
                    records.append(bytearray())
                    threading.Thread(target=self.pump, args=(source, destination, records[-1]), daemon=True).start()

    @staticmethod
    def pump(source, destination, record):
        with source, suppress(OSError):
            while data := source.recv(1 << 16):
                record += data
                destination.sendall(data)
            destination.shutdown(socket.SHUT_WR)

    def payload(self):
        """The bytes of `data` that the worker took from its caller, and that it sent to anyone."""
        inbound = [each for record in self.inbound for each in _messages(bytes(record).removeprefix(PREFACE))]
        taken = [message for stream in inbound if len(stream) > 1 for message in stream]  # a pull has one request
        sent = [message for record in self.outbound for stream in _messages(bytes(record)) for message in stream]
        return [sum(len(CallerMessage.FromString(m).data) for m in each if m[:1] == b"\x0a") for each in (taken, sent)]

    def close(self):
        self._listener.close()
