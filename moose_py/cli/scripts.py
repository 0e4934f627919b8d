"""An object in the user's Python file, named as FILE.py:NAME."""

from __future__ import annotations

import runpy
import sys
from pathlib import Path
from typing import Any

from moose_runtime.errors import InputError


def file_of(source: str) -> Path:
    """The file that a source names, with or without an object in it."""
    return Path(source.rpartition(":")[0] if ".py:" in source else source)


def python_object(source: str) -> Any:
    """Runs the file, though not as `__main__`. It can import its neighbours."""
    path, name = file_of(source), source.rpartition(":")[2]
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    sys.path.insert(0, str(path.resolve().parent))
    if name not in (names := runpy.run_path(str(path))):
        raise InputError(f"{path} defines no {name!r}.")
    return names[name]
