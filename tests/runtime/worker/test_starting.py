"""A worker as it starts: where it listens, how its callers wait, and that it can be stopped."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

import moose_py as pm
from moose_runtime.transport.addresses import listen_on_all
from moose_runtime.transport.direct.listener import open_listener
from moose_runtime.worker.server import Worker
from moose_runtime.worker.settings import Settings
from tests.runtime.sites import eventually, free_address, listens
from tests.runtime.trio import Trio, assert_squares, square


@pytest.fixture
def trio(stack):
    """With bob listening, and not yet taking runs."""
    trio = Trio(stack)
    trio.workers["bob"].stop()
    trio.start("bob", opens=False)
    return trio


def test_a_run_waits_for_a_worker_that_is_starting_and_says_so(trio, caplog):
    threading.Timer(1.5, trio.workers["bob"].open).start()
    assert_squares(trio.connect(wait=0.1))
    [warning] = [each.message for each in caplog.records if each.levelname == "WARNING" and "Waiting" in each.message]
    assert warning.startswith("Waiting for bob, which is starting.")


def test_a_run_keeps_trying_a_worker_that_stops_while_it_is_starting(trio, caplog):
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(assert_squares, trio.connect(wait=30))
        eventually(lambda: "Waiting for bob" in caplog.text)
        trio.workers["bob"].stop()
        time.sleep(0.5)
        trio.start("bob")
        run.result()


@pytest.mark.parametrize(("wait", "timeout"), [(0, 30), (1, 0.5)])
def test_the_wait_ends_with_the_timeout_and_can_be_declined(wait, timeout, trio):
    began = time.monotonic()
    with pytest.raises(pm.UnreachableError, match="bob: The worker is starting"):
        trio.connect(wait=wait).run(square, 3, timeout=timeout)
    assert time.monotonic() - began < 10


def has_ipv6():
    with suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "localhost", "127.0.0.1"])
def test_all_ports_answer_wherever_grpc_does(host, stack):
    def answering(port):
        hosts = set()
        for each in ["127.0.0.1", "::1"] if has_ipv6() else ["127.0.0.1"]:
            with suppress(OSError), socket.create_connection((each, int(port))):
                hosts.add(each)
        return hosts

    worker = Worker(Settings("alice", f"{host}:0", insecure=True, metrics=f"{host}:0"))
    stack.callback(worker.stop)
    grpc, metrics = (answering(each.rpartition(":")[2]) for each in (worker.address, worker.party.metrics.address))
    assert "127.0.0.1" in grpc and answering(worker.direct_port) == metrics == grpc


def test_a_name_with_several_addresses_gets_one_port_on_those_of_this_machine(stack, monkeypatch):
    found = [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (each, 0)) for each in ("192.0.2.1", "127.0.0.1", "127.0.0.2")]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    servers, port = listen_on_all("several", 0, open_listener)
    assert [stack.enter_context(each).getsockname() for each in servers] == [("127.0.0.1", port), ("127.0.0.2", port)]


def can_be_first_process():
    command = ["unshare", "--user", "--pid", "--fork", "true"]
    return shutil.which("unshare") and subprocess.run(command, capture_output=True).returncode == 0


@pytest.mark.parametrize("module", ["moose_runtime", "moose_py.cli.main"])
def test_sigterm_stops_a_worker_that_is_compiling(module, tmp_path, monkeypatch):
    """As a container's first process, where the system allows that. Such a process has no default handlers."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    moose = [sys.executable, "-c", f"from {module} import main; main()", "worker"]
    worker = [sys.executable, "-m", module] if module == "moose_runtime" else moose
    container = ["unshare", "--user", "--pid", "--fork", "--kill-child"] if can_be_first_process() else []
    address = free_address()
    with subprocess.Popen(
        [*container, *worker, "--name=alice", f"--listen={address}"], stdout=subprocess.PIPE
    ) as first:
        try:
            eventually(lambda: listens(address), 60)
            children = Path(f"/proc/{first.pid}/task/{first.pid}/children")
            os.kill(int(children.read_text()) if container else first.pid, signal.SIGTERM)
            assert first.wait(30) == 0 and not first.stdout.read()
        finally:
            first.kill()
