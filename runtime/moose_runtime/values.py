"""This module describes arrays as parties hold them, and gives layouts and attributes their protobuf form."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from moose_runtime.errors import ProgramError
from moose_runtime.protos import values_pb2

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
Attributes: TypeAlias = Mapping[str, Any]

# Sixteen opaque bytes, low word first: NumPy moves them about, and refuses to do arithmetic on them.
UINT128 = np.dtype("V16")

_NATIVE = ["bool", "float32", "float64", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))]
DTYPES: dict[str, np.dtype[Any]] = {name: np.dtype(name) for name in _NATIVE} | {
    "uint128": UINT128,
    "bits": np.dtype(np.uint64),  # 64 booleans in each word
    "text": np.dtype(np.uint8),  # UTF-8
}
MOST_AXES = 48  # NumPy takes 64, and kernels add axes of their own
_MOST_ELEMENTS = 1 << 56


class Layout(NamedTuple):
    """The type of an array: its dtype, by its name in `DTYPES`, and its shape."""

    dtype: str
    shape: Shape

    @classmethod
    def of(cls, array: Array) -> Layout:
        """Return the layout of an array. Its dtype is never "bits" or "text", which an array does not show."""
        return cls("uint128" if array.dtype == UINT128 else array.dtype.name, array.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    def to_proto(self) -> values_pb2.Layout:
        return values_pb2.Layout(dtype=self.dtype, shape=self.shape)

    def checked(self) -> Layout:
        """Return the layout, or raise `ProgramError` if no array can have it."""
        dtype, shape = self
        if dtype not in DTYPES:
            raise ProgramError(f"Unknown dtype {dtype!r:.64}.")
        # Axes of length 0 are left out of the product, since NumPy limits the other axes of an empty array too.
        if len(shape) > MOST_AXES or math.prod(filter(None, shape)) > _MOST_ELEMENTS:
            raise ProgramError("An array has too many axes or elements.")
        if shape and min(shape) < 0:
            raise ProgramError("An axis has a negative length.")
        return self

    @classmethod
    def from_proto(cls, message: values_pb2.Layout) -> Layout:
        return cls(message.dtype, tuple(message.shape)).checked()


def normalised(array: Array) -> Array:
    """Return the array with each true boolean as the byte 1, which is all that kernels and the vector machine expect.

    Other bytes can come from a peer, from a file, or from a library such as Pillow. NumPy takes them all as true.
    """
    return np.asarray(array.view(np.uint8) != 0) if array.dtype == np.bool_ else array


def text_to_array(text: str) -> Array:
    return np.frombuffer(text.encode(), np.uint8)


def array_to_text(array: Array) -> str:
    return array.tobytes().decode()


def write_attributes(attributes: Attributes, messages: Any) -> None:
    """Append `attributes` to a repeated Attribute field."""
    for name in sorted(attributes):
        _write_value(attributes[name], messages.add(name=name).value)


def read_attributes(messages: Iterable[values_pb2.Attribute]) -> dict[str, Any]:
    """Return the attributes in a repeated Attribute field, by name."""
    return {message.name: _read_value(message.value) for message in messages}


def _write_value(value: Any, message: values_pb2.Value) -> None:
    """Fill a Value message with one attribute, by its Python type."""
    match value:
        case None:
            message.SetInParent()
        case bool():
            message.flag = value
        case int():
            message.integer = value
        case float():
            message.real = value
        case str():
            message.text = value
        case np.ndarray():
            message.array.layout.CopyFrom(Layout.of(value).to_proto())
            message.array.data = value.tobytes()
        case tuple():
            message.items.SetInParent()
            for item in value:
                _write_value(item, message.items.items.add())
        case _:
            raise TypeError(f"{type(value).__name__} cannot be an attribute")


def _read_value(message: values_pb2.Value) -> Any:
    """Return the attribute that a Value message holds."""
    match message.WhichOneof("kind"):
        case None:
            return None
        case "items":
            return tuple(_read_value(item) for item in message.items.items)
        case "array":
            layout, data = Layout.from_proto(message.array.layout), message.array.data
            if len(data) != layout.nbytes:
                raise ProgramError(f"A constant of {layout} holds {len(data)} bytes.")
            return np.frombuffer(data, DTYPES[layout.dtype]).reshape(layout.shape)
        case kind:
            return getattr(message, kind)
