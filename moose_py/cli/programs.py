"""Declare the commands that take a computation, a model or a compiled program, and their options."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from moose_py.cli.options import Cluster, DryRun, LastRowIsData
from moose_py.cli.source_options import SourceOptions

app = typer.Typer()

Rounding = StrEnum("Rounding", ["stochastic", "exact"])
Network = StrEnum("Network", ["lan", "wan"])
Numbers = StrEnum("Numbers", ["fixed", "float"])
Pass = StrEnum("Pass", ["trace", "rewrite", "legalize", "lower", "schedule"])

Source = Annotated[
    str,
    typer.Argument(metavar="SOURCE", help="FILE.py:NAME, an ONNX or XGBoost model, a StableHLO module, or a program."),
]
Inputs = Annotated[
    list[str] | None,
    typer.Argument(metavar="[INPUT]...", help="Files (.npy, .npz, CSV) in order, or NAME=FILE, or NAME=-0.5."),
]
Shapes = Annotated[
    list[str] | None, typer.Option("--shape", metavar="NAME=4,3", help="An argument's shape, in place of its file.")
]
Storage = Annotated[list[str] | None, typer.Option(metavar="HOST=DIR", help="A folder for a host's loads and saves.")]
Dtype = Annotated[str | None, typer.Option(metavar="'fixed(I, F)'", help="What a model or a module computes in.")]
Private = Annotated[bool, typer.Option("--private", help="Keep a model's weights from the workers.")]
Columns = Annotated[str | None, typer.Option(metavar="A,B,...", help="The columns that a model takes.")]
Iterations = Annotated[int | None, typer.Option(metavar="N", min=1, help="Bounds a module's loops on secrets.")]
RoundingOption = Annotated[Rounding | None, typer.Option(help="How products are rounded; stochastic by default.")]
NetworkOption = Annotated[Network | None, typer.Option(help="What to choose methods for; lan by default.")]
Html = Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write a report that needs no other file.")]
Dot = Annotated[Path | None, typer.Option(metavar="FILE.dot", help="Write the graph for Graphviz.")]


@app.command()
def run(
    context: typer.Context,
    source: Source,
    inputs: Inputs = None,
    cluster: Cluster = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="OUT", help="A .npz, .npy or .csv.")] = None,
    on_host: Annotated[bool, typer.Option("--on-host", help="In the clear, here, checking each step.")] = False,
    numbers: Annotated[Numbers | None, typer.Option(help="With --on-host; fixed by default.")] = None,
    move: Annotated[list[str] | None, typer.Option(metavar="PLACEMENT", help="With --on-host, only this.")] = None,
    unchecked: Annotated[bool, typer.Option("--unchecked", help="Skip the trial run on Host.")] = False,
    dry_run: DryRun = False,
    storage: Storage = None,
    dtype: Dtype = None,
    private: Private = False,
    columns: Columns = None,
    last_row_is_data: LastRowIsData = False,
    max_iterations: Iterations = None,
    rounding: RoundingOption = None,
    network: NetworkOption = None,
) -> None:
    """Run a computation, a model or a program on files."""
    from moose_py.cli.running import OnHostOptions, run

    options = dtype, private, columns, max_iterations, rounding, network
    request = SourceOptions(source, inputs or (), storage or (), *options, None, last_row_is_data, dry_run)
    if on_host and getattr(context.get_parameter_source("cluster"), "name", None) == "ENVIRONMENT":
        cluster = None
    run(request, cluster, OnHostOptions.of(on_host, numbers, move), output, unchecked)


@app.command("compile")
def compile_(
    source: Source,
    inputs: Inputs = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="OUT.moose", help="The program.")] = None,
    print_after: Annotated[list[Pass] | None, typer.Option(help="Print the graph after this pass.")] = None,
    strip: Annotated[bool, typer.Option("--strip", help="Leave the source lines out of the file.")] = False,
    cluster: Annotated[Path | None, typer.Option(metavar="FILE", help="Compile for this cluster's hosts.")] = None,
    shape: Shapes = None,
    storage: Storage = None,
    dtype: Dtype = None,
    private: Private = False,
    columns: Columns = None,
    last_row_is_data: LastRowIsData = False,
    max_iterations: Iterations = None,
    rounding: RoundingOption = None,
    network: NetworkOption = None,
) -> None:
    """Write a program file, or print the graph after a pass."""
    from moose_py.cli.inspect import compile_

    options = dtype, private, columns, max_iterations, rounding, network
    request = SourceOptions(source, inputs or (), storage or (), *options, shape or (), last_row_is_data)
    compile_(request, cluster, output, print_after or (), strip)


@app.command()
def inspect(
    source: Source,
    inputs: Inputs = None,
    graph: Annotated[bool, typer.Option("--graph", help="Also print the logical graph.")] = False,
    party: Annotated[list[str] | None, typer.Option(metavar="HOST", help="Also print its graph; or 'all'.")] = None,
    latency: Annotated[float | None, typer.Option(metavar="MS", min=0, help="Of a message, in milliseconds.")] = None,
    bandwidth: Annotated[float | None, typer.Option(metavar="MBIT", help="Of a link, in Mbit/s.")] = None,
    html: Html = None,
    dot: Dot = None,
    shape: Shapes = None,
    storage: Storage = None,
    dtype: Dtype = None,
    private: Private = False,
    columns: Columns = None,
    last_row_is_data: LastRowIsData = False,
    max_iterations: Iterations = None,
    rounding: RoundingOption = None,
    network: NetworkOption = None,
) -> None:
    """Show who learns what, and what each line costs."""
    from moose_py.cli.inspect import inspect

    options = dtype, private, columns, max_iterations, rounding, network
    request = SourceOptions(source, inputs or (), storage or (), *options, shape or (), last_row_is_data)
    inspect(request, graph, party or (), latency, bandwidth, html, dot)


@app.command()
def debug(
    source: Source,
    inputs: Inputs = None,
    tolerance: Annotated[float, typer.Option(help="Of results, times max(1, |true value|).")] = 1e-4,
    headroom: Annotated[int, typer.Option(metavar="BITS", help="To spare in the recommended dtype.")] = 2,
    every_op: Annotated[bool, typer.Option("--all", help="List every op, however many.")] = False,
    html: Html = None,
    dot: Dot = None,
    storage: Storage = None,
    dtype: Dtype = None,
    private: Private = False,
    columns: Columns = None,
    last_row_is_data: LastRowIsData = False,
    max_iterations: Iterations = None,
    rounding: RoundingOption = None,
    network: NetworkOption = None,
) -> None:
    """Name the line that goes wrong on your sample data."""
    from moose_py.cli.inspect import debug

    options = dtype, private, columns, max_iterations, rounding, network
    request = SourceOptions(source, inputs or (), storage or (), *options, None, last_row_is_data)
    raise typer.Exit(0 if debug(request, tolerance, headroom, every_op, html, dot) else 1)
