"""The commands that take a computation, a model or a compiled program, and their options."""

import typer

app = typer.Typer()
