"""A module in Python's own types, so that only reading it needs MLIR."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from moose_py.errors import ModelError
from moose_py.ir.graph import Location
from moose_runtime.values import Array, Shape

_MOST_LISTED = 100


class Quantization(NamedTuple):
    """A stored integer q, from `lowest` to `highest`, stands for (q - zero_point) * scale."""

    scale: Array  # one number, or shaped to broadcast along the quantized axis
    zero_point: Array
    lowest: int
    highest: int


class TensorType(NamedTuple):
    """A quantized type has the dtype that stores it. Floats that NumPy lacks are float32."""

    shape: Shape
    dtype: np.dtype[Any]
    quantization: Quantization | None = None


ValueType = TensorType | list["ValueType"]  # a list is a tuple type


@dataclass(frozen=True)
class Region:
    """Values are known by their numbers. An op may also use those of the regions around it."""

    arguments: tuple[int, ...]
    types: tuple[ValueType, ...]
    operations: tuple[Operation, ...]
    results: tuple[int, ...]

    def walk(self) -> Iterator[Operation]:
        for operation in self.operations:
            yield operation
            for region in operation.regions:
                yield from region.walk()


@dataclass(frozen=True, eq=False)
class Operation:
    name: str  # without its dialect
    operands: tuple[int, ...]
    operand_types: tuple[ValueType, ...]
    results: tuple[int, ...]
    types: tuple[ValueType, ...]
    attributes: Mapping[str, Any]
    regions: tuple[Region, ...]
    location: Location

    @property
    def callee(self) -> str | None:
        key = {"call": "callee", "composite": "decomposition", "approx_top_k": "comparator"}.get(self.name)
        return None if key is None else str(self.attributes[key])


class Program(NamedTuple):
    name: str
    main: Region
    functions: Mapping[str, Region]


class Problem(NamedTuple):
    location: Location
    cause: str


def refusal(name: str, problems: list[Problem]) -> ModelError:
    lines = [f"  {location}: {cause.rstrip('.')}." for location, cause in dict.fromkeys(problems)]
    more = [f"  ... and {len(lines) - _MOST_LISTED} more."] if len(lines) > _MOST_LISTED else []
    return ModelError("\n".join([f"{name} cannot be imported:", *lines[:_MOST_LISTED], *more]))


def leaves(value: Any) -> Iterator[Any]:
    """Of a value or a type, either of which may be a nest of lists."""
    if isinstance(value, list):
        for each in value:
            yield from leaves(each)
    else:
        yield value
