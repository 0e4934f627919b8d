"""Decodes Universal Binary JSON (draft 12), in which XGBoost saves a model unless the file's name ends in .json."""

from __future__ import annotations

import struct
from typing import Any

MOST_LEVELS = 32
TOO_DEEP = f"it nests lists and objects more than {MOST_LEVELS} deep, which is the limit"

_INTEGERS = {b"i": "b", b"U": "B", b"I": "h", b"l": "i", b"L": "q"}  # from a marker to its code in `struct`
_NUMBERS = {**_INTEGERS, b"d": "f", b"D": "d"}
_CONSTANTS = {b"Z": None, b"T": True, b"F": False}


def opens_an_object(data: bytes) -> bool:
    """Return whether a brace is followed by the length of a key, where JSON has a quote."""
    return data[:1] == b"{" and data[1:2] in _INTEGERS


class _Decoder:
    """Reads values one after another. A `level` is how many lists and objects lie around the value."""

    def __init__(self, data: bytes) -> None:
        self.data, self.position = data, 0

    def broken(self, cause: str) -> ValueError:
        return ValueError(f"its UBJSON is broken at byte {self.position}: {cause}")

    def take(self, count: int) -> bytes:
        if count > len(self.data) - self.position:
            raise self.broken(f"the file ends within the next {count} bytes. Save or copy it again")
        self.position += count
        return self.data[self.position - count : self.position]

    def skip(self, marker: bytes) -> bool:
        """Pass over the marker if it comes next, and return whether it did."""
        found = self.data.startswith(marker, self.position)
        if found:
            self.position += 1
        return found

    def numbers(self, marker: bytes, count: int) -> list[Any]:
        data = self.take(count * struct.calcsize(f">{_NUMBERS[marker]}"))
        return list(struct.unpack(f">{count}{_NUMBERS[marker]}", data))

    def length(self) -> int:
        if (marker := self.take(1)) not in _INTEGERS or (length := self.numbers(marker, 1)[0]) < 0:
            raise self.broken("a length is expected")
        return int(length)

    def text(self) -> str:
        return self.take(self.length()).decode()

    def array(self, level: int) -> list[Any]:
        """Read a list whose opening bracket has been read. It has one of three forms.

        `$type#count` is followed by that many bare numbers, and `#count` by that many values. Any other list has values
        up to a closing bracket.
        """
        if self.skip(b"$"):
            if (marker := self.take(1)) not in _NUMBERS or not self.skip(b"#"):
                raise self.broken("a counted array of numbers is expected")
            return self.numbers(marker, self.length())
        if self.skip(b"#"):  # each item takes a byte or more, so a false count ends with the file
            return [self.value(level) for _ in range(self.length())]
        items = []
        while not self.skip(b"]"):
            items.append(self.value(level))
        return items

    def object(self, level: int) -> dict[str, Any]:
        fields = {}
        while not self.skip(b"}"):
            key = self.text()
            fields[key] = self.value(level)
        return fields

    def value(self, level: int) -> Any:
        """Read any value, by the marker that opens it."""
        marker = self.take(1)
        if marker in _NUMBERS:
            return self.numbers(marker, 1)[0]
        if marker in _CONSTANTS:
            return _CONSTANTS[marker]
        if marker == b"S":
            return self.text()
        if marker not in (b"[", b"{"):
            raise self.broken(f"{marker!r} opens no value that XGBoost writes")
        if level == MOST_LEVELS:
            raise ValueError(TOO_DEEP)
        return self.array(level + 1) if marker == b"[" else self.object(level + 1)


def loads(data: bytes) -> Any:
    """Return what `json.loads` would for the same document, or raise a ValueError that says where it is broken."""
    decoder = _Decoder(data)
    document = decoder.value(0)
    if decoder.position < len(data):
        raise decoder.broken("more data follows the model")
    return document
