"""Declares the options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Cluster = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", envvar="MOOSE_CLUSTER", help="A cluster file. Without it, three local worker processes."
    ),
]
RequiredCluster = Annotated[
    Path, typer.Option("--cluster", metavar="FILE", envvar="MOOSE_CLUSTER", help="A cluster file.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Run nothing, and list all that would stop the run.")]
LastRowIsData = Annotated[bool, typer.Option("--last-row-is-data", help="Even if it looks like a table's totals.")]
