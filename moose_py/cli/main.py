"""Gathers the commands of `moose`, and runs the one that is asked for."""

from __future__ import annotations

import gc
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from moose_py.cli import models, operating, programs
from moose_py.cli.options import Cluster
from moose_runtime import __version__
from moose_runtime.durable import remove_own_partial_files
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
app.add_typer(operating.app)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"moose-py {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    """Take the options that come before a command."""


@app.command()
def demo(
    cluster: Cluster = None,
    rows: Annotated[Path | None, typer.Option(metavar="FILE", help="Other rows of the same 30 columns.")] = None,
    deployed: Annotated[str | None, typer.Option(metavar="NAME", help="The demo's model, as deployed there.")] = None,
) -> None:
    """Classify tumours in secret, and check the answers."""
    from moose_py.cli.demo import run

    raise typer.Exit(0 if run(cluster, rows, deployed) else 1)


@app.command()
def ops() -> None:
    """List the ops, by dtype and placement."""
    from moose_py.cli.terminal import print_rows
    from moose_py.ops.coverage import table

    print("H: Host, M: Mirrored, R: Replicated\n")
    print_rows(table())


def _exit_on_signal(number: int, frame: object) -> None:
    """Exit at once, and leave no file half written. An exception would be lost in a callback from a C library."""
    remove_own_partial_files()
    os._exit(128 + number)


def main() -> None:
    """Run `moose`. An error that moose-py raises on purpose is printed without a traceback."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # a failed connection is reported once, as our own error
    gc.set_threshold(50_000)  # imports and compiling make many objects, and little garbage
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # and not ignored, as under nohup
            signal.signal(number, _exit_on_signal)
    try:
        app(prog_name="moose")
    except MooseError as error:
        sys.exit(f"{type(error).__name__}: {error}")
    finally:
        gc.freeze()  # so that the collector does not walk through every object at the exit
