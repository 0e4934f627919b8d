"""Worker processes that start in a moment, and can be made to die at a chosen step of their work.

A step is any change to a file or a folder, any flush, and any control message to a peer. As a program, this module
loads the kernels once and then forks a worker for each line of its input.
"""

import json
import mmap
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np

from moose_runtime.storage.shares import folder as share_folder
from moose_runtime.transport.peers import Peers
from tests.runtime.sites import PARTIES, eventually, free_address, listens

STEPS = [(os, name) for name in ("fsync", "replace", "unlink", "mkdir", "rmdir")]
STEPS += [(share_folder, "write_share"), (Peers, "send")]


def before_each_step(action, patch=setattr):
    def wrapped(function):
        def step(*arguments, **options):
            action()
            return function(*arguments, **options)

        return step

    for owner, name in STEPS:
        patch(owner, name, wrapped(getattr(owner, name)))


def countdown(path):
    """Shared between processes: the steps until one is fatal, or 0 for never, or -1 once it has been."""
    with open(path, "r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 8), np.int64)


class Mortals:
    """Three workers with storage folders under `root`."""

    def __init__(self, root):
        self.root, self.pids = root, {}
        self.folders, self.addresses = {name: root / name for name in PARTIES}, {n: free_address() for n in PARTIES}
        command = [sys.executable, "-m", "tests.runtime.storage.mortal"]
        with open(root / "log", "w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self._forker = subprocess.Popen(command, cwd=Path(__file__).parents[3], text=True, **pipes)
        self._countdowns = {}
        for name in PARTIES:
            self.folders[name].mkdir()
            (root / f"{name}.steps").write_bytes(bytes(8))
            self._countdowns[name] = countdown(root / f"{name}.steps")
            self.start(name)

    def start(self, name):
        options = [
            f"--name={name}",
            f"--listen={self.addresses[name]}",
            f"--storage={self.folders[name]}",
        ]
        print(json.dumps([str(self.root / f"{name}.steps"), options]), file=self._forker.stdin, flush=True)
        self.pids[name] = int(self._forker.stdout.readline())

    def _wait_for_death(self, name):
        eventually(lambda: not os.path.exists(f"/proc/{self.pids[name]}") and not listens(self.addresses[name]))

    def kill(self, name):
        os.kill(self.pids[name], signal.SIGKILL)
        self._wait_for_death(name)

    def restart(self, name, backup=None, empty=False):
        """On its own folder, or on a copy of a `backup`, or on an `empty` one."""
        self.kill(name)
        if backup or empty:
            shutil.rmtree(self.folders[name], ignore_errors=True)
            shutil.copytree(backup, self.folders[name]) if backup else self.folders[name].mkdir()
        self.start(name)

    def doom(self, name, step):
        self._countdowns[name][0] = step

    def has_died(self, name):
        return self._countdowns[name][0] < 0

    def revive(self, name):
        """Call off its death, or start it again if it has died. Returns whether it had."""
        has_died = self.has_died(name)
        self._countdowns[name][0] = 0
        if has_died:
            self._wait_for_death(name)
            self.start(name)
        return has_died

    def leftovers(self):
        patterns = ("*.next", ".*.partial", "commit-*")
        return [path for folder in self.folders.values() for pattern in patterns for path in folder.rglob(pattern)]

    def close(self):
        with self._forker:
            for name in PARTIES:
                self.kill(name)
        assert "Traceback" not in (self.root / "log").read_text()


def serve(steps_file, options):
    from moose_runtime.worker import process

    left, ready = countdown(steps_file), os.dup(1)

    def step():
        if left[0] == 1:
            left[0] = -1
            os.kill(os.getpid(), signal.SIGKILL)
        elif left[0] > 1:
            left[0] -= 1

    before_each_step(step)
    os.dup2(2, 1)
    try:
        process.main(options, on_ready=lambda: os.write(ready, b"%d\n" % os.getpid()))
    finally:
        os.write(ready, b"the worker has ended\n")
        os._exit(1)


if __name__ == "__main__":
    from moose_runtime import kernels
    from moose_runtime.backends.cpu import planner  # noqa: F401 (so that no worker has to import it)
    from moose_runtime.worker import server  # noqa: F401

    kernels.load()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if not os.fork():
            serve(*json.loads(line))
