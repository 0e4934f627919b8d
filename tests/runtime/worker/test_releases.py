"""Parties on different releases hear of both."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import pytest

import moose_py as pm
from moose_py.predictors import Cluster
from moose_runtime.protos import worker_pb2 as pb
from moose_runtime.transport.dialer import Dialer
from moose_runtime.transport.grpc import rpc
from tests.placements import alice, on
from tests.runtime.worker.test_decoders import converse, launch_of

negate = on(alice, lambda x: -x, [pm.int64])


@pytest.fixture
def first_release():
    """The address of a server that answers as a worker of release 0.1.0 does."""
    refusal = {"kind": "RefusedError", "message": "The worker speaks protocol version 2, and the caller 3."}
    identity, failure = pb.IdentifyReply(host="alice", protocol_version=2), pb.WorkerMessage(failure=refusal)
    methods = {
        "Identify": grpc.unary_unary_rpc_method_handler(lambda request, call: identity.SerializeToString()),
        "Run": grpc.stream_stream_rpc_method_handler(lambda requests, call: iter([failure.SerializeToString()])),
    }
    server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("moose.Worker", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"127.0.0.1:{port}"
    server.stop(0).wait()


def test_a_worker_of_the_first_release(first_release, workers):
    with Cluster(workers.addresses | {"alice": first_release}) as cluster:
        for attempt in (lambda: cluster.run(negate, 1), lambda: cluster.ping("alice"), cluster.models, cluster.refresh):
            with pytest.raises(pm.RefusedError, match=f"alice: .* moose-py 0.1.0, and its caller {pm.__version__}"):
                attempt()


@pytest.mark.parametrize(("stated", "named"), [("", "0.1.0"), ("9.1\x1b[0m", "9.1??0m")])
def test_a_caller_of_another_release(stated, named, workers, remote, stack):
    dialer = stack.enter_context(closing(Dialer(None, False)))
    address, both = workers.addresses["alice"], f"moose-py {pm.__version__}, and its caller {named}."
    assert both in converse(address, launch_of(remote.compile(negate, 1), release=stated)).failure.message
    for method, request, reply in [
        (rpc.IDENTIFY, pb.IdentifyRequest(release=stated), pb.IdentifyReply),
        (rpc.MODELS, pb.ModelRequest(host="alice", list={}, release=stated), pb.ModelReply),
    ]:
        assert both in reply.FromString(dialer.ask("alice", address, method, request)).failure.message
