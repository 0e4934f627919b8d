"""These checks bound the size of a graph's protobuf form, which the protobuf library has no option for."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from moose_runtime.errors import ProgramError
from moose_runtime.values import Attributes

_MOST_MESSAGE_BYTES = (1 << 31) - 1

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
_MOST_VARINT_BITS = 70


def _varint(data: bytes, position: int) -> tuple[int, int]:
    """Return the number that starts at `position`, and the position after it."""
    value = shift = 0
    while data[position] > 127 and shift < _MOST_VARINT_BITS:
        value |= (data[position] & 127) << shift
        position, shift = position + 1, shift + 7
    return value | (data[position] << shift), position + 1


def has_more_fields(data: bytes, most: int) -> bool:
    """Say whether a message has more than `most` fields of its own, counting each entry of a repeated one.

    An empty entry is two bytes long and decodes to forty times that, so entries are counted before they are decoded.
    """
    if len(data) <= most:
        return False
    position = 0
    try:
        for _ in range(most):
            tag, position = _varint(data, position)
            if (wire_type := tag & 7) in (_VARINT, _LENGTH_DELIMITED):
                number, position = _varint(data, position)
                if wire_type == _LENGTH_DELIMITED:
                    position += number
            else:
                position += _FIXED_BYTES.get(wire_type, 0)
    except IndexError:  # it has ended, or is cut short, which decoding reports
        return False
    return position < len(data)


def check_encodable(attributes: Iterable[Attributes]) -> None:
    """Refuse a graph whose arrays alone are too large for one message, before they are copied into it."""
    size = sum(value.nbytes for each in attributes for value in each.values() if isinstance(value, np.ndarray))
    if size > _MOST_MESSAGE_BYTES:
        raise ProgramError(
            f"The constants of a graph take {size >> 20:,} MiB, and protobuf holds less than 2,048. "
            "Pass large arrays as arguments, or load them from storage."
        )
