"""The options that `moose run`, `compile`, `inspect` and `debug` have in common: a source, and how to read it."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from moose_runtime.errors import InputError


def assignments(words: Sequence[str], form: str) -> dict[str, str]:
    """Read words of the form NAME=VALUE. An error shows `form` as the right way to write them."""
    pairs = [word.partition("=")[::2] for word in words]
    for word, (name, _) in zip(words, pairs, strict=True):
        if not name or "=" not in word:
            raise InputError(f"Write {form}, not {word!r}.")
        if sum(other == name for other, _ in pairs) > 1:
            raise InputError(f"{name} is given twice.")
    return dict(pairs)


def column_list(text: str | None) -> list[str] | None:
    """Read the value of --columns."""
    if not text:
        return None
    names = [name.strip() for name in text.split(",")]
    if not all(names):
        raise InputError("--columns has an empty name. Write A,B,C, with one name for each of the model's columns.")
    [(name, count)] = Counter(names).most_common(1)
    if count > 1:
        raise InputError(f"--columns names {name!r} more than once. Give one name for each of the model's columns.")
    return names


class SourceOptions(NamedTuple):
    """A source with its inputs and options, as the command line gives them."""

    source: str
    inputs: Sequence[str]
    storage: Sequence[str]
    dtype: str | None
    private: bool
    columns: str | None
    max_iterations: int | None
    rounding: str | None
    network: str | None
    shapes: Sequence[str] | None = None  # None where the values are needed, and not their shapes alone
    last_row_is_data: bool = False
    is_dry_run: bool = False  # which lists missing arguments with all else that is missing

    @property
    def file_and_name(self) -> tuple[Path, str]:
        """The source's file, and the name after the colon of FILE.py:NAME, or "" if there is none."""
        file, _, name = self.source.rpartition(":")
        return (Path(file), name) if file.lower().endswith(".py") else (Path(self.source), "")

    @property
    def folders(self) -> dict[str, str]:
        """The storage folder of each host that `--storage` names."""
        folders = assignments(self.storage, "--storage HOST=DIR")
        if not all(folders.values()):
            raise InputError("--storage needs a folder after the `=`.")
        return folders

    def check_hosts(self, hosts: Collection[str]) -> None:
        """Refuse a storage folder for any host but these."""
        if unknown := [host for host in self.folders if host not in hosts]:
            known = ", ".join(sorted(hosts))
            raise InputError(f"--storage names {unknown[0]!r}, which takes no part. The hosts are {known}.")

    def check_destination(self, path: Path | None, *suffixes: str) -> None:
        """Refuse an output path that cannot be written or is an input. Call it first, so that no work is lost."""
        if path is None:
            return
        if path.suffix.lower() not in suffixes:
            raise InputError(f"{path} must end in {' or '.join(suffixes)}.")
        if not path.parent.is_dir() or path.is_dir():
            raise InputError(f"{path} is a folder." if path.is_dir() else f"The folder {path.parent} does not exist.")
        read = [str(self.file_and_name[0]), *self.inputs, *(word.partition("=")[2] for word in self.inputs)]
        if path.exists() and any(os.path.exists(each) and path.samefile(each) for each in read):
            raise InputError(f"{path} is one of the inputs, and would be lost.")
