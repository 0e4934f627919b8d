"""A storage folder keeps the current share in KEY.share, and a draft in KEY.share.next.

A commit renames the draft over the current share, so no old generation stays. A commit of several keys first writes a
journal, `.state/commit-ID.json`, which lists the drafts by key and tag. Whoever comes upon a draft finishes the
journals that a stopped process has left.
"""

from __future__ import annotations

import errno
import fcntl
import json
import os
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from moose_runtime.durable import (
    check_permission,
    check_place,
    clear_partial_files,
    creating,
    remove_if_abandoned,
    replacing,
    sync,
    sync_folders,
)
from moose_runtime.errors import InputError, StorageError
from moose_runtime.storage.faults import failing_as
from moose_runtime.storage.keys import MODELS, STATE, paths_of
from moose_runtime.storage.shares.locks import Locks
from moose_runtime.storage.shares.share import SUFFIX, Share, read_share, read_tag, write_share
from moose_runtime.storage.shares.store import ShareStore, StoredShare, draft_in_the_way

JOURNAL_VERSION = 1

_DRAFT = ".next"
_LASTING_ERRORS = (errno.EIO, errno.EACCES)  # by which a share counts as damaged


def _draft_of(path: Path) -> Path:
    return path.with_name(path.name + _DRAFT)


def _key_of(name: str) -> str | None:
    """Return the shortest key that names this share's or draft's file, or None if it is neither.

    "x.share" and "x.share.next" give "x". "x.share.share" gives itself, since the key "x.share" names the file
    "x.share". A name that is not valid Unicode has no key.
    """
    name = name.removesuffix(_DRAFT)
    if not name.lower().endswith(SUFFIX) or name != name.encode(errors="replace").decode():
        return None
    stem = name.removesuffix(SUFFIX)
    return name if not stem or stem.lower().endswith(SUFFIX) else stem


def _whole_draft(path: Path) -> Share | None:
    """Read a draft, or return None if it is gone or was not written to its end."""
    try:
        return read_share(path)
    except (InputError, FileNotFoundError):
        return None


class FolderShares(ShareStore):
    """A store of shares in files, which outlast a kill or a power cut at any moment."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._locks: dict[str, Locks] = {}

    def locks(self, host: str) -> Locks:
        if host not in self._locks:
            with suppress(OSError):  # a save reports this later, and a load needs no lock file
                (self._folder / STATE / host).mkdir(0o700, parents=True, exist_ok=True)
            self._locks.setdefault(host, Locks(self._folder / STATE / host / "shares.lock"))
        return self._locks[host]

    def _path(self, key: str) -> Path:
        return paths_of(self._folder, key, (SUFFIX,))[0]

    def lock_name(self, key: str) -> str:
        return str(self._path(key))

    def stored_keys(self) -> list[str]:
        keys = set()
        for parent, folders, names in os.walk(self._folder):
            if Path(parent) == self._folder:
                folders[:] = set(folders) - {MODELS, STATE}
            for path in (Path(parent, name) for name in names):
                if (key := _key_of(str(path.relative_to(self._folder)))) and not path.is_symlink():
                    keys.add(key)
        return list(keys)

    def clear_leftovers(self) -> None:
        """Delete the files that a stopped process left half written. A whole draft stays, since it may be committed."""
        with suppress(OSError, StorageError):  # which is reported to whoever needs the journal's keys
            self._finish_journals()
        for parent, _, names in os.walk(self._folder):
            clear_partial_files(Path(parent))
            for path in (Path(parent, name) for name in names if name.endswith(_DRAFT) and _key_of(name)):
                with suppress(OSError):
                    if _whole_draft(path) is None:
                        remove_if_abandoned(path)

    def _read_current(self, path: Path, recheck: bool) -> Share:
        """Read a committed share. A subclass may answer from a cache."""
        return read_share(path, recheck)

    def read(self, key: str, recheck: bool = False) -> StoredShare:
        """Read a key's share and draft, after finishing any commit that a stopped process has left."""
        path, draft = self._path(key), None
        # The draft is read first, so that it is seen in one place or the other if it is renamed meanwhile.
        if has_draft := os.path.isfile(f"{path}{_DRAFT}"):
            with failing_as(f"The draft of {key!r} cannot be read"):
                self._finish_journals()
                draft = _whole_draft(_draft_of(path))
            if recheck and not os.access(path.parent, os.W_OK):
                raise StorageError(f"An interrupted save of {key!r} cannot be finished while its folder is read-only.")
        try:
            return StoredShare(self._read_current(path, recheck), "", draft, has_draft)
        except (FileNotFoundError, NotADirectoryError):
            return StoredShare(None, "", draft, has_draft)
        except IsADirectoryError:
            raise StorageError(f"A folder lies where the share of {key!r} belongs. Move {path.name} away.") from None
        except InputError as error:
            return StoredShare(None, error.message, draft, has_draft)
        except OSError as error:
            message = f"{key!r} cannot be read: {error.strerror}."
            if error.errno not in _LASTING_ERRORS:
                raise StorageError(message) from None
            return StoredShare(None, message, draft, has_draft)

    def check_save(self, key: str) -> None:
        with failing_as(f"{key!r} cannot be saved"):
            check_place(path := _draft_of(self._path(key)))
            check_permission(path)

    def write_draft(self, key: str, share: Share) -> None:
        path = _draft_of(self._path(key))
        with failing_as(f"{key!r} cannot be saved"):
            check_place(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with creating(path, 0o600) as file:
                    write_share(file, share)
            except FileExistsError:
                raise draft_in_the_way(key) from None

    def flush_drafts(self, keys: Iterable[str]) -> None:
        with failing_as("The new shares cannot be flushed"):
            sync_folders(self._folder, *map(self._path, keys))

    def commit(self, tags: Mapping[str, str]) -> None:
        with failing_as("The new shares cannot be committed"):
            self._commit(tags)
            for key, tag in tags.items():
                if read_tag(self._path(key)) != tag:
                    raise StorageError(f"The new share of {key!r} has vanished from the storage folder.")

    def _commit(self, tags: Mapping[str, str]) -> None:
        """Rename the drafts, under a journal unless there is only one, whose renaming is atomic."""
        if len(tags) == 1:
            self._rename_drafts(tags)
            return
        journal = self._folder / STATE / f"commit-{secrets.token_hex(8)}.json"
        with replacing(journal, 0o600) as file:
            file.write(json.dumps({"version": JOURNAL_VERSION, "drafts": tags}).encode())
        self._finish_journal(journal)

    def _rename_drafts(self, tags: Mapping[str, str]) -> None:
        """Rename each draft that has its tag over the current share, and flush their folders."""
        paths = {self._path(key): tag for key, tag in tags.items()}
        for path, tag in paths.items():
            if read_tag(_draft_of(path)) == tag:
                with suppress(FileNotFoundError):  # a load beside this one has just done the same
                    _draft_of(path).replace(path)
        sync(*{path.parent for path in paths if path.parent.is_dir()})

    def _finish_journals(self) -> None:
        for journal in (self._folder / STATE).glob("commit-*.json"):
            self._finish_journal(journal)

    def _finish_journal(self, journal: Path) -> None:
        """Rename the drafts that a journal lists, and then delete it.

        The journal's lock keeps new saves of its keys waiting, since they find a draft and come here too.
        """
        with suppress(FileNotFoundError), open(journal, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                fields = json.load(file)
                if fields["version"] != JOURNAL_VERSION:
                    raise ValueError
                tags = {str(key): str(tag) for key, tag in fields["drafts"].items()}
            except (ValueError, KeyError, TypeError, AttributeError):
                raise StorageError(
                    f"{STATE}/{journal.name} is damaged. Delete it, and save again what the interrupted run was saving."
                ) from None
            self._rename_drafts(tags)
            journal.unlink()

    def discard_draft(self, key: str) -> None:
        with failing_as(f"The draft of {key!r} cannot be deleted"):
            _draft_of(self._path(key)).unlink(missing_ok=True)
