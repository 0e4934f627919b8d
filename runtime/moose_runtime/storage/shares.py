"""One party's share of a saved secret, and its file: a line of JSON, then the bytes of two parts."""

from __future__ import annotations

import json
import mmap
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from moose_runtime.errors import InputError
from moose_runtime.values import DTYPES, Array, Layout

FORMAT_VERSION = 1
SUFFIX = ".share"
QUERY = "share"  # asks a storage for the share under a key, and not for the plain value

TAG = Layout("uint64", (2,))

SMALL_BYTES = 1 << 16  # of a file that is quicker to read than to map

_MOST_HEADER_BYTES = 4096
_ALIGNMENT = 64
_FIELDS = ("tag", "dtype", "players", "holder", "ring", "shape")


@dataclass(frozen=True)
class Share:
    tag: str  # random, and the same in the three shares of one save
    dtype: str  # of the secret
    players: tuple[str, ...]
    holder: str
    ring: str  # the dtype of the parts
    parts: tuple[Array, ...] = field(repr=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.parts[0].shape


def _checksum(fields: Mapping[str, Any], *data: memoryview) -> int:
    start = zlib.crc32(json.dumps([fields[name] for name in _FIELDS]).encode())
    return reduce(lambda total, piece: zlib.crc32(piece, total), data, start)


def write_share(file: BinaryIO, share: Share) -> None:
    first, second = (np.ascontiguousarray(part).reshape(-1).view(np.uint8).data for part in share.parts)
    fields = {name: getattr(share, name) for name in _FIELDS}
    header = json.dumps({"version": FORMAT_VERSION, **fields, "crc32": _checksum(fields, first, second)})
    file.write(f"{header}{' ' * (~len(header) % _ALIGNMENT)}\n".encode())
    file.writelines([first, second])


@lru_cache(4096)
def _checksums(*file_identity: int) -> set[int]:
    """Those that a file has been seen to match, so that each is summed once and not in every run."""
    return set()


def read_share(path: Path) -> Share:
    """Large parts are mapped, not copied. Any bytes make a valid share, so only the checksum shows damage."""
    with open(path, "rb") as file:
        header, status = file.readline(_MOST_HEADER_BYTES), os.fstat(file.fileno())
        try:
            fields = json.loads(header)
            if fields["version"] != FORMAT_VERSION:
                raise InputError(f"{path.name} is not in format version {FORMAT_VERSION}, which this release reads.")
            if status.st_size <= SMALL_BYTES:
                data = memoryview(file.read())
            else:
                data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))[len(header) :]
            both = np.frombuffer(data, DTYPES[fields["ring"]]).reshape((2, *fields["shape"]))
            matched = _checksums(status.st_dev, status.st_ino, status.st_ctime_ns)
            if fields["crc32"] not in matched and fields["crc32"] != _checksum(fields, data):
                raise ValueError
            matched.add(fields["crc32"])
            names = fields["tag"], fields["dtype"], tuple(fields["players"]), fields["holder"], fields["ring"]
            return Share(*names, (both[0, ...], both[1, ...]))
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            raise InputError(f"{path.name} is damaged.") from None
