"""This module writes files so that a kill or a power cut at any moment leaves the old contents or the new."""

from __future__ import annotations

import errno
import fcntl
import os
import re
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_PARTIAL = re.compile(r"\.[0-9a-f]{16}\.partial")  # the name of a file that is being written

_own_partial_files: set[Path] = set()


def sync(*paths: Path) -> None:
    """Make files, or the entries of folders, outlast a power cut."""
    for path in paths:
        try:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:  # some folders can be written and not read, and some file systems cannot flush one
            if error.errno not in (errno.EACCES, errno.EINVAL) or not path.is_dir():
                raise


def sync_folders(root: Path, *files: Path) -> None:
    """Flush every folder on the way from `root` to these files, since any of them may be new."""
    sync(*{folder for file in files for folder in file.parents if folder.is_relative_to(root)})


def _os_error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def _nearest_folder(path: Path) -> Path:
    """Return the innermost of a path's parents that exists."""
    return next(each for each in path.parents if each.exists())


def check_place(path: Path) -> None:
    """Raise an `OSError` if no file can lie at `path`, even once its folders are made."""
    with suppress(FileNotFoundError):
        if stat.S_ISDIR(os.lstat(path).st_mode):  # which fails if a file lies where a folder is needed
            raise _os_error(errno.EISDIR)
    folder = _nearest_folder(path)
    # `pathconf` gives the longest name that the file system allows, or -1 if it has no limit.
    if any(0 < os.pathconf(folder, "PC_NAME_MAX") < len(os.fsencode(name)) for name in path.relative_to(folder).parts):
        raise _os_error(errno.ENAMETOOLONG)


def check_permission(path: Path) -> None:
    """Raise the `OSError` that making this file would meet in a folder that cannot be written, and write nothing."""
    if not os.access(folder := _nearest_folder(path), os.W_OK | os.X_OK):
        raise _os_error(errno.EROFS if os.statvfs(folder).f_flag & os.ST_RDONLY else errno.EACCES)


@contextmanager
def creating(path: Path, mode: int) -> Iterator[BinaryIO]:
    """Open a new file, which is flushed at the end or else deleted. A lock on it shows that it is in use."""
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield file
            file.flush()
            os.fsync(file.fileno())
        except BaseException:
            path.unlink(missing_ok=True)
            raise


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once it is whole, and vanishes otherwise."""
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    _own_partial_files.add(partial)
    try:
        with creating(partial, mode) as file:
            yield file
        partial.replace(path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)
        _own_partial_files.discard(partial)


def remove_own_partial_files() -> None:
    """Delete what this process is writing through `replacing`, just before it exits without unwinding."""
    for path in list(_own_partial_files):
        with suppress(OSError):
            path.unlink()


def remove_if_abandoned(path: Path) -> None:
    """Delete a file from `creating`, unless some process is still writing it."""
    with suppress(OSError), open(path, "rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        path.unlink()


def clear_partial_files(*folders: Path) -> None:
    """Delete what a killed process has left of `replacing` in these folders."""
    for path in (path for folder in folders for path in folder.glob(".*.partial")):
        if _PARTIAL.fullmatch(path.name):
            remove_if_abandoned(path)
