"""Declares the options that several commands take."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

NumberKind = StrEnum("NumberKind", ["fixed", "float"])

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
Numbers = Annotated[NumberKind | None, typer.Option(help="With --on-host; fixed by default.")]


def cluster_to_use(context: typer.Context, cluster: Path | None, on_host: bool) -> Path | None:
    """Return the cluster file, unless only the environment names it and --on-host overrules that."""
    source = context.get_parameter_source("cluster")
    return None if on_host and source and source.name == "ENVIRONMENT" else cluster
