"""Runs a worker as a process, for `python -m moose_runtime` and `moose worker`."""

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
from typing import Any

from moose_runtime.errors import MooseError

log = logging.getLogger("moose")

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """Have glibc reuse large buffers. Faulting in fresh pages costs more than most kernels do."""
    with suppress(OSError, AttributeError, TypeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        mallopt(_M_ARENA_MAX, 1)


def argument_parser(program: str) -> argparse.ArgumentParser:
    """Return the parser of a worker's flags. `program` is the command that its help shows."""
    description = "Serve one party. SIGTERM or Ctrl-C lets the runs under way finish, and a second one does not."
    parser = argparse.ArgumentParser(program, description=description)
    parser.add_argument("--config", metavar="FILE", help="settings in TOML: these, and peers, limits and a broker")
    parser.add_argument("--name", help="the host that this worker is")
    parser.add_argument("--listen", metavar="HOST:PORT", help="port 0 picks a free one")
    links = parser.add_mutually_exclusive_group()
    links.add_argument("--direct", metavar="PORT", type=int, help="the port for direct links (default: a free one)")
    links.add_argument("--no-direct", dest="direct", action="store_const", const=False, help="use gRPC alone")
    parser.add_argument("--storage", metavar="DIR", help="a folder for values, models and records (default: memory)")
    security = parser.add_mutually_exclusive_group()
    security.add_argument("--certs", metavar="DIR", help="use mutual TLS, with a folder of certificates")
    security.add_argument("--insecure", action="store_true", help="allow plain text beyond loopback")
    parser.add_argument("--policy", metavar="FILE", help="who may do what; under TLS, all else is refused")
    parser.add_argument("--backend", choices=["cpu", "xla"], help="xla runs large products through JAX, on any GPU")
    parser.add_argument("--until-stdin-closes", action="store_true", help="stop with the process that started it")
    return parser


def _on_stop_signals(action: Callable[[], object]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: action())


def _serve(flags: dict[str, Any], on_ready: Callable[[], object]) -> None:
    """Start a worker, compile its kernels, and serve until a signal or the end of its input says to stop."""
    from moose_runtime import kernels
    from moose_runtime.worker.audit import JsonFormatter
    from moose_runtime.worker.server import Worker
    from moose_runtime.worker.settings import read_settings

    follows_input = flags.pop("until_stdin_closes")
    settings = read_settings(flags.pop("config"), flags)
    if settings.log_format == "json":
        logging.root.handlers[0].setFormatter(JsonFormatter())
    keep_freed_memory()
    worker = Worker(settings)
    if worker.health_address:
        log.info("serving health on %s", worker.health_address)
    if worker.party.metrics:
        log.info("serving metrics on %s", worker.party.metrics.address)
    if worker.direct_port:
        log.info("serving direct links on port %d", worker.direct_port)
    kernels.load(lambda: log.info("compiling the kernels for this machine, which happens once"))
    if settings.backend == "xla":
        from moose_runtime import backends
        from moose_runtime.backends import xla

        backends.use(xla.XlaBackend())
        log.info("large products run through XLA on %s", xla.device())
    gc.freeze()  # collections need not walk Numba's many objects

    stopping, hurried = threading.Event(), threading.Event()  # set by the first signal, and by the second
    _on_stop_signals(lambda: (hurried if stopping.is_set() else stopping).set())
    if follows_input:
        threading.Thread(target=_set_at_end_of_input, args=(hurried, stopping), daemon=True).start()
    worker.open()
    security = "mutual TLS" if settings.certs else "plain text"
    os.write(1, f"{settings.name} is listening with {security} on {worker.address}\n".encode())  # in one piece
    on_ready()
    while not stopping.wait(1):  # a signal that lands on another thread does not end an endless wait
        pass
    worker.stop(hurried.is_set)


def _set_at_end_of_input(*events: threading.Event) -> None:
    """Set the events once standard input closes, as it does when the process that started this one ends."""
    with open(0, "rb", buffering=0, closefd=False) as unlocked:  # sys.stdin's lock would block the exit
        unlocked.read()
    for event in events:
        event.set()


def main(
    arguments: Sequence[str] | None = None,
    program: str = "python -m moose_runtime",
    on_ready: Callable[[], object] = lambda: None,
) -> int:
    """Run a worker with these flags until it is stopped, and return the exit status."""
    # A container's first process ignores a signal that it has no handler for. While it starts, a worker has no run to
    # finish, and an exception could be lost in a callback from Numba's compiler.
    _on_stop_signals(lambda: os._exit(0))
    options = argument_parser(program).parse_args(arguments)
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    log.setLevel(logging.INFO)
    # Every run logs a line, and neither format shows these (see "Optimization" in Python's Logging HOWTO).
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging._srcfile = None
    try:
        _serve(vars(options), on_ready)
    except MooseError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return 1
    return 0
