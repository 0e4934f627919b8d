"""Value types, which annotate arguments, and the values that are known while tracing."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from moose_py.errors import TraceError
from moose_py.ir.dtypes import DType, as_dtype, float64, int64, uint8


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


SCALAR_TYPES = FloatType(), IntType()
_IMPLIED_DTYPES: dict[ValueType | None, DType] = {FloatType(): float64, IntType(): int64, BytesType(): uint8}


def declared_dtype(dtype: Any, vtype: ValueType | None) -> DType | None:
    """Return the dtype that a `dtype=` and a `vtype=` argument agree on, or None if neither gives one."""
    if vtype is not None and not isinstance(vtype, ValueType):
        raise TraceError(f"vtype= takes a value type such as TensorType(float64), not {vtype!r}.")
    implied = vtype.dtype if isinstance(vtype, TensorType) else _IMPLIED_DTYPES.get(vtype)
    if dtype is not None and vtype is not None and as_dtype(dtype) != implied:
        raise TraceError(f"dtype={dtype} contradicts vtype={vtype}.")
    return implied if dtype is None else as_dtype(dtype)


class Text(str):
    vtype = StringType()


class TensorShape(tuple[int, ...]):
    vtype = ShapeType()

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return TensorShape(item) if isinstance(index, slice) else item


class Unit:
    vtype = UnitType()
