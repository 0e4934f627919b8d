"""A `moose` command for shell scripts that spares each call its imports, by forking from a process that has them.

`python warm_moose.py SOCKET` is that process, and `python warm_moose.py SOCKET ARGUMENT...` is the command.
"""

import json
import os
import signal
import socket
import sys

PRELOADED = ["moose_py.api", "moose_runtime.worker.server"]


def call(path, arguments):
    """Hand the arguments and the standard streams to a fork, pass SIGTERM on to it, and exit as it does."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        socket.send_fds(connection, [json.dumps([os.getcwd(), arguments]).encode()], [0, 1, 2])
        replies = connection.makefile()
        pid = int(replies.readline())
        signal.signal(signal.SIGTERM, lambda *_: os.kill(pid, signal.SIGTERM))
        sys.exit(int(replies.readline() or 1))


def run_command(connection, *_):
    from moose_py.cli.main import main

    message, streams, *_ = socket.recv_fds(connection, 1 << 16, 3)
    connection.sendall(f"{os.getpid()}\n".encode())
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    folder, sys.argv[1:] = json.loads(message)
    os.chdir(folder)
    try:
        main()
    except SystemExit as end:
        if isinstance(end.code, str):
            print(end.code, file=sys.stderr)
        sys.stdout.flush()
        connection.sendall(b"1\n" if end.code else b"0\n")


def serve(path):
    import pkgutil
    import socketserver
    from importlib import import_module

    from moose_py import cli
    from moose_runtime import kernels

    for name in [*PRELOADED, *(each.name for each in pkgutil.walk_packages(cli.__path__, "moose_py.cli."))]:
        import_module(name)
    kernels.load()

    class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
        pass

    server = Server(path, run_command)
    print("ready", flush=True)
    server.serve_forever()


if __name__ == "__main__":
    if sys.argv[2:]:
        call(sys.argv[1], sys.argv[2:])
    else:
        serve(sys.argv[1])
