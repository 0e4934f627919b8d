"""Several workers on one machine, forked from a process that has loaded the kernels once for all of them.

The argument is JSON: for each name, the options of `python -m moose_runtime`. Standard output gets a line
for each worker's process and one for its address, and ends once all have started or failed.
"""

from __future__ import annotations

import gc
import json
import os
import sys

from moose_runtime import kernels
from moose_runtime.worker import process, server  # noqa: F401 (gRPC starts no thread until it is used)


def _close_output() -> None:
    """Close this process's end of standard output, whose reader waits until all have done so."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main() -> None:
    """Load the kernels, fork a worker for each name, and wait for all of them to end."""
    gc.disable()  # loading makes many objects, and little garbage
    kernels.load()
    gc.freeze()
    gc.enable()
    children = []
    for name, options in json.loads(sys.argv[1]).items():
        if not (pid := os.fork()):
            status = process.main([f"--name={name}", *options, "--until-stdin-closes"], on_ready=_close_output)
            sys.stderr.flush()
            os._exit(status)
        children.append(pid)
        os.write(sys.stdout.fileno(), f"{name} has the process id {pid}\n".encode())
    _close_output()
    for pid in children:
        os.waitpid(pid, 0)
    os._exit(0)  # unloading Numba takes longer than the rest


if __name__ == "__main__":
    main()
