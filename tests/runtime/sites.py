"""Tests of whole clusters use these ports, links that can be cut, brokers, and parties with their own authorities."""

import json
import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, suppress

import pytest

from moose_runtime.transport.tls.issuing import issue

PARTIES = ("alice", "bob", "carole")
PROXY_HOST = "127.0.0.2"
MOSQUITTO = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")

needs_mosquitto = pytest.mark.skipif(not MOSQUITTO, reason="Mosquitto is not installed, so MQTT is not tested")

_ports = iter(range(10_000 + os.getpid() % 100 * 200, 32_000))


def free_address():
    """Return an address below the ports that the kernel hands out, so it stays free while its server restarts."""
    for port in _ports:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return f"127.0.0.1:{port}"
    raise AssertionError("no port is free")


def free_port():
    return int(free_address().split(":")[1])


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return value


def listens(address):
    with suppress(OSError), socket.create_connection(address.split(":")):
        return True
    return False


class Link:
    """A TCP proxy. While it is cut, connections stay open and nothing gets through.

    It has another loopback address than the workers, so that it can stand for a `direct` port under the same number.
    """

    def __init__(self, address, port=0, is_up=None):
        self._target, self._listener = address.split(":"), socket.create_server((PROXY_HOST, port))
        self.address, self.is_up = f"{PROXY_HOST}:{self._listener.getsockname()[1]}", is_up or threading.Event()
        self.is_up.set()
        self.connections = self.delay = 0
        self._near_ends, self._dropped = [], set()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while self._listener.fileno() >= 0:
            with suppress(OSError), ExitStack() as unless_connected:
                near = unless_connected.enter_context(self._listener.accept()[0])
                far = socket.create_connection(self._target)
                unless_connected.pop_all()
                self.connections += 1
                self._near_ends.append(near)
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, destination):
        with suppress(OSError):
            destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while self.is_up.wait() and (data := source.recv(1 << 16)) and self.is_up.wait():
                destination.sendall(data)
                if self.delay:
                    time.sleep(self.delay)
        with source, suppress(OSError):
            if source not in self._dropped:
                destination.shutdown(socket.SHUT_RDWR)

    def drop_near_ends(self):
        """End the connections for those who dialled, and tell the other ends nothing."""
        self._dropped.update(self._near_ends)
        for near in self._near_ends:
            with suppress(OSError):
                near.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.close()


class Mosquitto:
    """A broker on loopback, which forgets all when it restarts."""

    def __init__(self, folder, settings=""):
        self.address, self._config = free_address(), folder / "mosquitto.conf"
        # When it is started as root, it must stay so to read the test's files.
        lines = ["user root", f"listener {self.address.split(':')[1]} 127.0.0.1", "allow_anonymous true", settings, ""]
        self._config.write_text("\n".join(lines))
        self.start()

    def start(self):
        self._process = subprocess.Popen([MOSQUITTO, "-c", self._config], stderr=subprocess.DEVNULL)
        eventually(lambda: listens(self.address))

    def stop(self):
        self._process.kill()
        self._process.wait()


def separate_authorities(root, names):
    """Give each name a folder of certificates under `root`, from an authority of its own that the others trust."""
    for name in names:
        issue(root / "authorities" / name, [name])
        shutil.copytree(root / "authorities" / name / name, root / name)
        (root / name / "trusted").mkdir()
    for name in names:
        for other in set(names) - {name}:
            shutil.copy(root / other / "ca.pem", root / name / "trusted" / f"{other}.pem")
    return root


def audit_of(folder):
    return [json.loads(line) for line in (folder / ".state" / folder.name / "audit.log").read_text().splitlines()]
