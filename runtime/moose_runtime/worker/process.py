"""A worker as a process: `python -m moose_runtime` and `moose worker`."""

from __future__ import annotations

import argparse
import ctypes
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from moose_runtime.errors import MooseError

log = logging.getLogger("moose")

_GRACE_SECONDS = 5
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """Have glibc reuse large buffers. Faulting in fresh pages costs more than most kernels do."""
    with suppress(OSError, AttributeError, TypeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        mallopt(_M_ARENA_MAX, 1)


def _parser(program: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(program, description="Serve one party until SIGTERM or Ctrl-C.")
    parser.add_argument("--name", required=True, help="the host that this worker is")
    parser.add_argument("--listen", required=True, metavar="HOST:PORT", help="port 0 picks a free one")
    parser.add_argument("--storage", metavar="DIR", help="a folder of .npy and .csv files (default: memory)")
    security = parser.add_mutually_exclusive_group()
    security.add_argument("--certs", metavar="DIR", help="use mutual TLS, with a folder from `moose certs`")
    security.add_argument("--insecure", action="store_true", help="allow plain text beyond loopback")
    parser.add_argument("--until-stdin-closes", action="store_true", help="stop with the process that started it")
    return parser


def _serve(options: argparse.Namespace, on_ready: Callable[[], object]) -> None:
    from moose_runtime import kernels
    from moose_runtime.storage import FolderStorage
    from moose_runtime.worker.server import Worker

    keep_freed_memory()
    storage = None if options.storage is None else FolderStorage(options.storage)
    kernels.load(lambda: log.info("compiling the kernels for this machine, which happens once"))
    worker = Worker(options.name, options.listen, storage, options.certs, options.insecure)
    gc.freeze()  # collections need not walk Numba's many objects

    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())
    if options.until_stdin_closes:
        threading.Thread(target=_set_at_end_of_input, args=(stopping,), daemon=True).start()
    security = "mutual TLS" if options.certs else "plain text"
    os.write(1, f"{options.name} is listening with {security} on {worker.address}\n".encode())  # in one piece
    on_ready()
    while not stopping.wait(1):  # a signal that lands on another thread does not end an endless wait
        pass
    worker.stop(_GRACE_SECONDS)


def _set_at_end_of_input(event: threading.Event) -> None:
    with open(0, "rb", buffering=0, closefd=False) as unlocked:  # sys.stdin's lock would block the exit
        unlocked.read()
    event.set()


def main(
    arguments: Sequence[str] | None = None,
    program: str = "python -m moose_runtime",
    on_ready: Callable[[], object] = lambda: None,
) -> int:
    options = _parser(program).parse_args(arguments)
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    log.setLevel(logging.INFO)
    try:
        _serve(options, on_ready)
    except MooseError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return 1
    return 0
