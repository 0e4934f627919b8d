"""Listening for callers and peers."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from moose_runtime.errors import ConfigurationError
from moose_runtime.protos import worker_pb2 as pb
from moose_runtime.storage import MemoryStorage, Storage
from moose_runtime.transport import rpc
from moose_runtime.transport.certificates import Credentials
from moose_runtime.transport.dialer import Dialer
from moose_runtime.worker.service import Service

_MOST_CALLS = 256  # each holds a thread; one more is refused, since waiting for a thread could deadlock


def _handlers(service: Service) -> dict[str, Any]:
    def unary(method: Any, request: Any, reply: Any) -> Any:
        return grpc.unary_unary_rpc_method_handler(method, request.FromString, reply.SerializeToString)

    return {
        rpc.RUN: grpc.stream_stream_rpc_method_handler(service.run),
        rpc.PULL: grpc.unary_stream_rpc_method_handler(service.pull, pb.PullRequest.FromString),
        rpc.DESCRIBE: unary(service.describe, pb.DescribeRequest, pb.DescribeReply),
        rpc.MODELS: unary(service.models, pb.ModelRequest, pb.ModelReply),
        rpc.IDENTIFY: unary(service.identify, pb.IdentifyRequest, pb.IdentifyReply),
    }


class Worker:
    """Serves from its creation until `stop`. Port 0 picks a free port, which `address` then shows."""

    def __init__(
        self,
        name: str,
        listen: str,
        storage: Storage | None = None,
        certs: str | os.PathLike[str] | None = None,
        insecure: bool = False,
    ) -> None:
        own = None if certs is None else Credentials.load(certs, name)
        self._dialer = Dialer(own, insecure)
        self._dialer.check(listen)
        self._server = grpc.server(
            ThreadPoolExecutor(_MOST_CALLS, "moose-call"),
            options=[*rpc.OPTIONS, ("grpc.so_reuseport", 0)],
            maximum_concurrent_rpcs=_MOST_CALLS,
        )
        for path, handler in _handlers(Service(name, storage or MemoryStorage(), self._dialer)).items():
            _, service, method = path.split("/")
            self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, {method: handler})])
        try:
            if own is None:
                port = self._server.add_insecure_port(listen)
            else:
                tls = grpc.ssl_server_credentials([(own.key, own.certificate)], own.authority, require_client_auth=True)
                port = self._server.add_secure_port(listen, tls)
        except RuntimeError:
            raise ConfigurationError(f"Cannot listen on {listen}: it is in use, or not on this machine.") from None
        self.address = f"{rpc.split_address(listen)[0]}:{port}"
        self._server.start()

    def stop(self, grace: float | None = None) -> None:
        """Refuse new calls, and cancel those still open after `grace` seconds."""
        self._server.stop(grace).wait()
        self._dialer.close()
