"""A plan file holds a model's programs without its weights, for the parties to approve. It is an uncompressed ZIP."""

from __future__ import annotations

import json
import shutil
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from moose_py.artifacts.file_errors import writing
from moose_py.artifacts.program import OpenedProgram, Program, open_program
from moose_py.frontends.onnx.client import ClientSide
from moose_runtime.durable import replacing
from moose_runtime.errors import ProgramError
from moose_runtime.storage.models.store import check_name

FORMAT_VERSION = 1
MAGIC = b"PK"

_INDEX = "plan.json"
_MOST_PROGRAMS = 32


def columns_taken(client: ClientSide) -> list[str]:
    """Name the columns of a model's rows, before its client encodes them. A column without a name has an empty one."""
    if client.columns:
        return list(client.columns)
    if len(client.inputs) > 1:
        return [port.name for port in client.inputs]
    match client.inputs[0].shape:
        case (_, int(width)):
            return [""] * width
    return []


def write(path: Path, model: str, programs: Iterable[Program], columns: Sequence[str] = ()) -> None:
    """Write a plan. `columns` name those of the model's rows, for the people who approve it."""
    with writing(path), TemporaryDirectory() as folder, replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for number, program in enumerate(programs):
            program.save(draft := Path(folder, "program"), source=False)
            archive.write(draft, f"{number}.moose")
        index = {"version": FORMAT_VERSION, "model": model, "programs": len(archive.infolist())}
        archive.writestr(_INDEX, json.dumps({**index, "columns": list(columns)}))


def _open_programs(archive: zipfile.ZipFile, path: Path, count: int | None) -> Iterator[OpenedProgram]:
    """Yield each program of the archive, compiled again.

    No checksum covers the archive's directory, so only the `count`, which older plans lack, shows a lost entry.
    """
    members = [each for each in archive.infolist() if each.filename != _INDEX]
    if not 0 < len(members) <= _MOST_PROGRAMS or count not in (None, len(members)):
        raise ValueError
    with TemporaryDirectory() as folder:
        for member in members:
            with archive.open(member) as source, open(copy := Path(folder, path.name), "wb") as target:
                shutil.copyfileobj(source, target)
            yield open_program(copy)


def read(path: Path) -> tuple[str, list[OpenedProgram]]:
    """Return the model's name, and its programs, each compiled again from its logical graph."""
    try:
        with zipfile.ZipFile(path) as archive:
            if any(each.compress_type != zipfile.ZIP_STORED for each in archive.infolist()):
                raise ValueError
            index = json.loads(archive.read(_INDEX))
            if index["version"] != FORMAT_VERSION:
                raise ProgramError(f"{path.name} is not in format version {FORMAT_VERSION}, which this release reads.")
            return check_name(index["model"]), list(_open_programs(archive, path, index.get("programs")))
    except (zipfile.BadZipFile, OSError, EOFError, ValueError, KeyError, TypeError, RuntimeError):
        raise ProgramError(f"{path.name} is not a whole plan, as `moose deploy --plan` writes it.") from None


def columns(path: Path) -> list[str]:
    """Return the names that a plan gives to the model's columns. No digest covers them, and older plans have none."""
    with zipfile.ZipFile(path) as archive:
        names = json.loads(archive.read(_INDEX)).get("columns")
    return list(map(str, names)) if isinstance(names, list) else []
