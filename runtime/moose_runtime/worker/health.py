"""A health check that starts quickly: `python -m moose_runtime.worker.health NAME HOST:PORT [CERTS]`."""

from __future__ import annotations

import argparse
import sys

from moose_runtime.errors import MooseError
from moose_runtime.transport.dialer import Dialer
from moose_runtime.transport.tls.certificates import Credentials


def main() -> None:
    """Ping the worker that the arguments name, and exit with its error if it cannot take runs."""
    parser = argparse.ArgumentParser(description="Exit 0 if the worker can take runs.")
    parser.add_argument("name")
    parser.add_argument("address", metavar="HOST:PORT")
    parser.add_argument("certs", nargs="?", help="the worker's own folder, if it uses TLS")
    options = parser.parse_args()
    try:
        credentials = options.certs and Credentials.reloading(options.certs, options.name)
        Dialer(credentials, insecure=False).ping(options.name, options.address)
    except MooseError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
