"""Value types, which annotate arguments, and the values that are known while tracing."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from moose_py.errors import TraceError
from moose_py.ir.dtypes import DType, as_dtype


@dataclass(frozen=True)
class ValueType:
    pass


@dataclass(frozen=True)
class TensorType(ValueType):
    dtype: DType

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", as_dtype(self.dtype))


@dataclass(frozen=True)
class AesTensorType(ValueType):
    """Encrypted fixed-point values, as 224 booleans for each along a new first axis."""

    dtype: DType

    def __post_init__(self) -> None:
        if not isinstance(self.dtype, DType) or not self.dtype.is_fixedpoint:
            raise TraceError(f"A ciphertext holds a fixed dtype, not {self.dtype!r}.")


class FloatType(ValueType):
    """A float64 scalar."""


class IntType(ValueType):
    """An int64 scalar."""


class StringType(ValueType):
    """Text that is fixed when tracing, and so is public."""


class ShapeType(ValueType):
    """A shape, which is public."""


class UnitType(ValueType):
    """What `save` returns."""


class BytesType(ValueType):
    """A uint8 vector, given as bytes."""


class AesKeyType(ValueType):
    """An AES-128 key, as 128 booleans."""


class Text(str):
    vtype = StringType()


class TensorShape(tuple[int, ...]):
    vtype = ShapeType()

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return TensorShape(item) if isinstance(index, slice) else item


class Unit:
    vtype = UnitType()
