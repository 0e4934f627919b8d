"""This module says which files of a storage folder a key names, and keeps keys from naming any other."""

from __future__ import annotations

import os
from pathlib import Path

from moose_runtime.errors import StorageError

MODELS, STATE = ".models", ".state"  # the subfolders of deployed models and of records, which no key reaches


def paths_of(folder: Path, key: str, suffixes: tuple[str, ...]) -> list[Path]:
    """Return the key's own path if it ends in one of the suffixes, and otherwise its path with each of them.

    Raise `StorageError` if one of them, with links followed, lies outside `folder` or in `MODELS` or `STATE`.
    """

    def is_reachable(path: Path) -> bool:
        if not path.is_relative_to(folder):
            return False
        # Some file systems ignore case.
        return not any(top.casefold() in (MODELS, STATE) for top in path.relative_to(folder).parts[:1])

    if key and "\0" not in key:
        names = [key] if key.lower().endswith(suffixes) else [key + suffix for suffix in suffixes]
        paths = [Path(os.path.realpath(folder / name)) for name in names]
        if all(map(is_reachable, paths)):
            return paths
    raise StorageError(f"The key {key!r} does not name a file inside the storage folder.")
