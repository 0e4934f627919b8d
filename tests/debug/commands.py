"""Running `moose` in this process, which spares each command its start."""

import shlex
from typing import NamedTuple

from typer.testing import CliRunner

import moose_py as pm
from moose_py.cli.main import app


class Ran(NamedTuple):
    status: int
    out: str
    err: str


def moose(line):
    try:
        result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    except pm.MooseError as error:
        return Ran(1, "", f"{type(error).__name__}: {error}")
    return Ran(result.exit_code, result.stdout, result.stderr)
