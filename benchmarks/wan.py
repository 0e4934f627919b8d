"""Time workers and a client in four network namespaces, with 20 ms of delay each way. This needs root.

Each namespace has a TUN device, and a relay holds every packet back, so that the kernel needs no netem.
"""

import fcntl
import multiprocessing
import os
import select
import struct
import subprocess
import sys
import time
from collections import deque
from contextlib import ExitStack, suppress

import moose_py as pm
from benchmarks.harness import PARTIES, median_seconds, print_headings, print_row
from benchmarks.workloads import RINGS, workload

DELAY = 0.02
NAMES = ("matmul100", "relu", "sigmoid", "logreg", "softmax", "argmax", "mlp1", "trees")
ADDRESSES = {name: f"10.77.0.{number}" for number, name in enumerate((*PARTIES, "client"), 1)}

_TUNSETIFF, _PLAIN_TUN = 0x400454CA, 0x1001  # from linux/if_tun.h


def inside(name: str, *command: str) -> list[str]:
    """Return the command that runs `command` in a host's namespace."""
    return ["ip", "netns", "exec", f"moose-{name}", *command]


def namespace(name: str, stack: ExitStack) -> int:
    """Make a host's namespace, and return the descriptor of its device."""
    subprocess.run(["ip", "netns", "add", f"moose-{name}"], check=True)
    stack.callback(subprocess.run, ["ip", "netns", "delete", f"moose-{name}"])
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", f"moose-{name}".encode(), _PLAIN_TUN))
    subprocess.run(["ip", "link", "set", f"moose-{name}", "netns", f"moose-{name}"], check=True)
    for words in (
        f"address add {ADDRESSES[name]}/24 dev moose-{name}",
        f"link set moose-{name} mtu 60000 up",
        "link set lo up",
    ):
        subprocess.run(inside(name, "ip", *words.split()), check=True)
    return device


def relay(devices: dict[bytes, int]) -> None:
    """Pass each IPv4 packet on to the device of its destination, after the delay."""
    held: deque[tuple[float, bytes]] = deque()
    while True:
        timeout = max(held[0][0] - time.monotonic(), 0) if held else None
        for device in select.select(devices.values(), [], [], timeout)[0]:
            with suppress(BlockingIOError):
                while packet := os.read(device, 1 << 16):
                    held.append((time.monotonic() + DELAY, packet))
        while held and held[0][0] <= time.monotonic():
            packet = held.popleft()[1]
            if packet[0] >> 4 == 4 and packet[16:20] in devices:
                os.write(devices[packet[16:20]], packet)


def measure() -> None:
    """Act as the client, in its own namespace, and print the table."""
    print_headings("Workload", '"lan": time', "Rounds", "MB", '"wan": time', "Rounds", "MB")
    workers = {name: f"{ADDRESSES[name]}:50000" for name in PARTIES}
    runtimes = [
        pm.GrpcMooseRuntime(workers, insecure=True, wait=120, target=pm.Target(network=n)) for n in ("lan", "wan")
    ]
    for name in NAMES:
        task, cells = workload(name), []
        for runtime in runtimes:
            program = runtime.compile(job := task.computation(RINGS["FM64"]), *task.secret)
            taken = median_seconds(runtime, job, *task.secret, runs=3)
            cells += [f"{taken:.2f} s", str(program.rounds), f"{program.bytes_sent / 1e6:.1f}"]
        print_row(f"`{name}`", *cells)


def main() -> None:
    with ExitStack() as stack:
        devices = {bytes(map(int, address.split("."))): namespace(name, stack) for name, address in ADDRESSES.items()}
        process = multiprocessing.get_context("fork").Process(target=relay, args=(devices,))
        process.start()
        stack.callback(process.kill)
        for name in PARTIES:
            command = inside(
                name, sys.executable, "-m", "moose_runtime", "--name", name, "--insecure", "--until-stdin-closes"
            )
            quiet = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            stack.enter_context(subprocess.Popen([*command, "--listen", f"{ADDRESSES[name]}:50000"], **quiet))
        subprocess.run(inside("client", sys.executable, "-m", "benchmarks.wan", "--as-client"), check=True)


if __name__ == "__main__":
    measure() if "--as-client" in sys.argv else main()
