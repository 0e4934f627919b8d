"""Collects the files that a command would write, and then writes all of them or none."""

from __future__ import annotations

import os
import stat
import tomllib
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import tomlkit

from moose_runtime import config
from moose_runtime.durable import replacing
from moose_runtime.errors import ConfigurationError
from moose_runtime.transport.tls.issuing import is_private_key, mode_of
from moose_runtime.worker import approvals


def _contents(path: Path) -> bytes | None:
    with config.about(path):
        return path.read_bytes() if path.exists() else None


def _assign(table: Any, keys: Sequence[str], value: Any, inline: bool) -> None:
    """Set a key in nested tables, or delete it if `value` is None. Missing tables are made, `inline` or not."""
    key, *below = keys
    if below and key in table:
        _assign(table[key], below, value, inline)
    elif value is None:
        table.pop(key, None)
    else:
        for inner in reversed(below):
            value = {inner: value}
        if inline and isinstance(value, dict):
            entries, value = value, tomlkit.inline_table()
            value.update(entries)
        table[key] = value


def _make_folder(folder: Path, made: list[Path], mode: int = 0o777) -> None:
    """Make a folder and those above it, and add each new one to `made`."""
    if not folder.is_dir():
        _make_folder(folder.parent, made)
        folder.mkdir(mode)
        made.append(folder)


class Changes:
    """Files as they will be after `commit`. Until then nothing is written, and reads see the changes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._before: dict[Path, bytes | None] = {}
        self._after: dict[Path, bytes] = {}
        self.private_folders: list[Path] = []  # to be made for their owner alone, if they are missing

    @property
    def paths(self) -> list[Path]:
        """The files that would change."""
        return [path for path, data in self._after.items() if data != self._before[path]]

    def read(self, path: Path) -> bytes | None:
        """Return a file's contents as they will be, or None if there will be no such file."""
        if path not in self._before:
            self._before[path] = _contents(path)
        return self._after.get(path, self._before[path])

    def write(self, files: dict[Path, bytes]) -> None:
        """Give files new contents, which reach the disk at `commit`."""
        for path, data in files.items():
            self.read(path)  # so that `commit` can tell if someone else has changed it
            self._after[path] = data

    def fields(self, path: Path) -> dict[str, Any]:
        """Return the keys of a TOML file that is known to be valid, or none if there is no such file."""
        return tomllib.loads((self.read(path) or b"").decode("utf-8-sig"))

    def _edit(self, path: Path, keys: Sequence[str], edit: Callable[[Any, bool], None]) -> None:
        """Call `edit(tables, inline)` on a TOML file, and keep its comments and its layout.

        The result is read back and compared with the same edit of plain dicts, since a policy must never come to mean
        something else. It would if a new table's header landed among dotted keys, so an inline table is tried next.
        """
        expected = self.fields(path)
        edit(expected, False)
        for inline in (False, True):
            with suppress(tomlkit.exceptions.TOMLKitError, ValueError):
                document = tomlkit.parse((self.read(path) or b"").decode("utf-8-sig"))
                edit(document, inline)
                text = tomlkit.dumps(document)
                if tomllib.loads(text) == expected:
                    self.write({path: text.encode()})
                    return
        raise ConfigurationError(f"{path} is laid out in a way that cannot be edited. Set `{'.'.join(keys)}` by hand.")

    def set(self, path: Path, keys: Sequence[str], value: Any) -> None:
        """Set one key of a TOML file, or delete it if `value` is None."""
        self._edit(path, keys, lambda tables, inline: _assign(tables, keys, value, inline))

    def set_in_order(self, path: Path, table: str, key: str, value: Any) -> None:
        """Do as `set` in a top-level table. A new key goes before those that follow it in the alphabet."""

        def edit(tables: Any, inline: bool) -> None:
            present = list(tables.get(table, ()))
            _assign(tables, [table, key], value, inline)
            if key not in present:
                for later in sorted(each for each in present if each > key):  # each moves behind the new key
                    tables[table][later] = tables[table].pop(later)

        self._edit(path, [table, key], edit)

    def append(self, path: Path, keys: Sequence[str], value: Any) -> None:
        """Add a value to a list in a TOML file. The list is made if need be."""

        def edit(tables: Any, inline: bool) -> None:
            try:
                reduce(getitem, keys, tables).append(value)
            except KeyError:
                _assign(tables, keys, [value], inline)

        self._edit(path, keys, edit)

    def commit(self) -> None:
        """Write every file under a temporary name, and rename them in the order of `write` once all are on disk."""
        made: list[Path] = []
        try:
            with ExitStack() as renames:
                with config.about(self._folder):
                    _make_folder(self._folder, made)
                renames.enter_context(approvals.locked(self._folder / "policy.toml"))  # which locks the whole folder
                self._check_untouched()
                for folder in self.private_folders:
                    with config.about(folder):
                        _make_folder(folder, made, 0o700)
                for path in reversed(self.paths):  # the stack renames the last one first
                    self._stage(path, renames, made)
        except BaseException as error:
            for folder in reversed(made):
                with suppress(OSError):
                    folder.rmdir()
            if isinstance(error, OSError):
                raise ConfigurationError(f"The files cannot be written: {error.strerror}.") from None
            raise

    def _check_untouched(self) -> None:
        """Refuse to undo what another command or an editor has written, as while this one waited for an answer."""
        for path, data in self._before.items():
            if _contents(path) != data:
                raise ConfigurationError(f"{path} has changed meanwhile, so nothing is written. Run the command again.")

    def _stage(self, path: Path, renames: ExitStack, made: list[Path]) -> None:
        """Write a file's new contents beside it. It keeps its owner, its links, and its mode unless it is a key."""
        target = Path(os.path.realpath(path))
        with config.about(path):
            _make_folder(target.parent, made)
            file = renames.enter_context(replacing(target, mode_of(path)))
            if target.exists():
                old = target.stat()
                with suppress(PermissionError):
                    os.fchown(file.fileno(), old.st_uid, old.st_gid)
                if not is_private_key(path):
                    os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
            file.write(self._after[path])
            file.flush()
            os.fsync(file.fileno())
