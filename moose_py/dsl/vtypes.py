"""Value types say what an argument is, as in PyMoose. Strings and shapes are Python values while tracing."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from moose_py.errors import TraceError
from moose_py.ir.dtypes import DType, as_dtype, float64, int64, uint8


@dataclass(frozen=True)
class ValueType:
    """The base of the types that `vtype=` takes. For a tensor, `dtype=` says the same more briefly.

    Example:
        >>> isinstance(pm.TensorType(pm.float64), pm.ValueType)
        True
    """


@dataclass(frozen=True)
class TensorType(ValueType):
    """The value type of a tensor.

    Args:
        dtype: The type of its elements.

    Example:
        >>> pm.Argument(pm.host_placement("alice"), vtype=pm.TensorType(pm.float64)).dtype
        float64
    """

    dtype: DType

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", as_dtype(self.dtype))


@dataclass(frozen=True)
class AesTensorType(ValueType):
    """The value type of encrypted fixed-point numbers, which `encrypt` makes and `decrypt` takes.

    Args:
        dtype: The fixed dtype of the numbers.

    Example:
        >>> pm.AesTensorType(pm.fixed(14, 23)).dtype
        fixed(14, 23)
    """

    dtype: DType

    def __post_init__(self) -> None:
        if not isinstance(self.dtype, DType) or not self.dtype.is_fixedpoint:
            raise TraceError(f"A ciphertext holds a fixed dtype, not {self.dtype!r}.")


class FloatType(ValueType):
    """The value type of a float64 scalar.

    Example:
        >>> alice = pm.host_placement("alice")
        >>> @pm.computation
        ... def f(x: pm.Argument(alice, vtype=pm.FloatType())):
        ...     with alice:
        ...         return x + 1
        >>> pm.LocalMooseRuntime([alice]).run(f, 1.5).outputs
        {'output_0': array(2.5)}
    """


class IntType(ValueType):
    """The value type of an int64 scalar.

    Example:
        >>> alice = pm.host_placement("alice")
        >>> @pm.computation
        ... def f(x: pm.Argument(alice, vtype=pm.IntType())):
        ...     with alice:
        ...         return x + 1
        >>> pm.LocalMooseRuntime([alice]).run(f, 7).outputs
        {'output_0': array(8)}
    """


class StringType(ValueType):
    """The value type of a string, such as a storage key. It is known while tracing, and so is public.

    Example:
        >>> alice = pm.host_placement("alice")
        >>> @pm.computation
        ... def f(x: pm.Argument(alice, vtype=pm.StringType())):
        ...     with alice:
        ...         return pm.constant(len(x))
        >>> pm.LocalMooseRuntime([alice]).run(f, "four").outputs
        {'output_0': array(4)}
    """


class ShapeType(ValueType):
    """The value type of a shape. It is known while tracing, and so is public.

    Example:
        >>> alice = pm.host_placement("alice")
        >>> @pm.computation
        ... def f(x: pm.Argument(alice, vtype=pm.ShapeType())):
        ...     with alice:
        ...         return pm.ones(x, pm.int64)
        >>> pm.LocalMooseRuntime([alice]).run(f, (3,)).outputs
        {'output_0': array([1, 1, 1])}
    """


class UnitType(ValueType):
    """The value type of what `save` returns, which holds nothing.

    Example:
        >>> @pm.computation
        ... def keep(x: pm.Argument(pm.host_placement("alice"), pm.int64)):
        ...     print(pm.save("x", x, placement=x.placement).vtype)
        >>> program = pm.compile(keep, {"x": 7})
        UnitType()
    """


class BytesType(ValueType):
    """The value type of a uint8 vector that is given as bytes.

    Example:
        >>> alice = pm.host_placement("alice")
        >>> @pm.computation
        ... def f(x: pm.Argument(alice, vtype=pm.BytesType())):
        ...     with alice:
        ...         return pm.flip(x)
        >>> pm.LocalMooseRuntime([alice]).run(f, b"hi").outputs
        {'output_0': array([105, 104], dtype=uint8)}
    """


class AesKeyType(ValueType):
    """The value type of an AES-128 key, for `decrypt`.

    A host's key is given as 16 bytes or 128 booleans, and a replicated placement's as the shares from `split_key`.

    Example:
        >>> pm.Argument(pm.host_placement("alice"), vtype=pm.AesKeyType()).vtype
        AesKeyType()
    """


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
    """A string while tracing, which has a `vtype` as PyMoose's do."""

    vtype = StringType()


class TensorShape(tuple[int, ...]):
    """A shape while tracing. A computation that returns one gives one output, and not one for each length."""

    vtype = ShapeType()

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return TensorShape(item) if isinstance(index, slice) else item


class Unit:
    """The token that `save` returns, which a computation may return without adding an output."""

    vtype = UnitType()
