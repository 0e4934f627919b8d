"""Two functions need private attributes of gRPC, and do without if those are gone. These tests then fail."""

from contextlib import closing

import pytest

from moose_runtime.protos.worker_pb2 import LifelineRequest
from moose_runtime.transport.dialer import Dialer
from moose_runtime.transport.grpc import rpc
from moose_runtime.transport.grpc.client import drain, is_connected
from moose_runtime.worker.server import Worker
from moose_runtime.worker.settings import Settings
from tests.runtime.sites import eventually


@pytest.fixture
def worker(stack):
    worker = Worker(Settings("alice", "127.0.0.1:0"))
    stack.callback(worker.stop)
    worker.open()
    return worker


@pytest.fixture
def channel(worker, stack):
    return stack.enter_context(closing(Dialer(None, False))).client("alice", worker.address).connect().channel


def test_a_channel_says_whether_it_is_connected(worker, channel):
    assert not is_connected(channel)
    channel.unary_unary(rpc.IDENTIFY)(b"")
    assert is_connected(channel)
    worker.servers[0].stop(0).wait()
    eventually(lambda: not is_connected(channel))


def test_a_cancelled_stream_is_left_with_no_event_due(channel):
    call = channel.unary_stream(rpc.LIFELINE)(LifelineRequest(host="alice").SerializeToString())
    next(call)
    call.cancel()
    assert call._state.due, "gRPC now takes the last events itself, so `drain` can go"
    drain(call)
    assert not call._state.due
