"""The commands and their options."""

from __future__ import annotations

import gc
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from moose_py.cli import models, programs
from moose_py.cli.options import Cluster, RequiredCluster
from moose_runtime import __version__
from moose_runtime.errors import MooseError

app = typer.Typer(
    help="Compute on data that three workers share and none of them sees.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables, which may be secrets
    rich_markup_mode=None,
)

app.add_typer(models.app)
app.add_typer(programs.app)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"moose-py {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    pass


@app.command()
def demo(
    cluster: Cluster = None,
    rows: Annotated[Path | None, typer.Option(metavar="FILE", help="Other rows of the same 30 columns.")] = None,
) -> None:
    """Classify tumours in secret, and check the answers."""
    from moose_py.cli.demo import run

    raise typer.Exit(0 if run(cluster, rows) else 1)


@app.command()
def ops() -> None:
    """List the ops, by dtype and placement."""
    from moose_py.cli.workers import print_rows
    from moose_py.ops.coverage import table

    print("H: Host, M: Mirrored, R: Replicated\n")
    print_rows(table())


@app.command(add_help_option=False, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def worker(context: typer.Context) -> None:
    """Serve one party."""
    from moose_runtime.worker import process

    raise typer.Exit(process.main(context.args, "moose worker"))


@app.command()
def certs(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Holds the authority, and a folder for each party.")],
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="The workers and the clients.")],
    days: Annotated[int, typer.Option(min=1, max=3650, help="How long a certificate lasts.")] = 365,
    renew: Annotated[bool, typer.Option("--renew", help="Replace certificates that exist.")] = False,
) -> None:
    """Issue keys and certificates for mutual TLS."""
    from moose_runtime.transport.certificates import AUTHORITY_KEY, issue

    issued = issue(folder, names, days, renew)
    for name in names:
        print(f"{folder / name}: {'issued' if name in issued else 'exists, and is kept'}")
    print(f"Give each party its own folder alone, and {folder / AUTHORITY_KEY} to nobody.")


@app.command()
def status(cluster: RequiredCluster) -> None:
    """Say which workers of a cluster can take runs."""
    from moose_py.client.cluster import connect

    failures = 0
    with connect(cluster) as runtime:
        for host, address in runtime.addresses.items():
            try:
                runtime.ping(host)
                print(f"{host}: ready at {address}")
            except MooseError as error:
                print(f"{host}: {error.message}")
                failures += 1
    raise typer.Exit(1 if failures else 0)


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # a failed connection is reported once, as our own error
    gc.set_threshold(50_000)  # imports and compiling make many objects, and little garbage
    try:
        app(prog_name="moose")
    except MooseError as error:
        sys.exit(f"{type(error).__name__}: {error}")
    finally:
        gc.freeze()  # which spares the exit a walk through all of them
