"""Runs the user's Python file, which the command line names as FILE.py:NAME."""

from __future__ import annotations

import sys
from contextlib import redirect_stdout
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from moose_runtime.errors import InputError, MooseError


def split_source(source: str) -> tuple[Path, str]:
    """Return a source's file, and the name after the colon of FILE.py:NAME, or "" if there is none."""
    file, _, name = source.rpartition(":")
    return (Path(file), name) if file.lower().endswith(".py") else (Path(source), "")


def run_python_file(path: Path) -> dict[str, Any]:
    """Run a file, though not as `__main__`, and return its globals.

    It can import its neighbours, and what it prints goes to standard error.
    """
    from moose_py.dsl.tracer import failed_line  # not above, since `predict` starts its workers first

    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    loader = SourceFileLoader(f"moose_source_{path.stem}", str(path.resolve()))
    module = sys.modules[loader.name] = ModuleType(loader.name)
    module.__file__ = loader.path
    sys.path.insert(0, str(path.resolve().parent))
    try:
        with redirect_stdout(sys.stderr):
            exec(loader.source_to_code(path.read_bytes(), loader.path), vars(module))
    except MooseError as error:
        error.where = error.where or str(failed_line(error) or "")
        raise
    except Exception as cause:
        failure = InputError(f"{path.name} cannot be imported: {type(cause).__name__}: {cause}")
        failure.where = "" if isinstance(cause, SyntaxError) else str(failed_line(cause) or "")
        raise failure from None
    return vars(module)
