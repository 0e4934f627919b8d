"""Choosing a dtype from typical rows, and refusing rows that are far from typical."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from moose_py.ir.dtypes import DType, fixed
from moose_runtime.errors import InputError, MooseError, RangeError
from moose_runtime.values import Array

HEADROOM_BITS = 3

_TOLERANCE = 2e-5  # on the sample, so that other rows stay within 1e-4
_MOST_VALUES = 1 << 16  # of the sample that are run


def limits(sample: Array) -> Array:
    """For each column of a table, or else for the whole. A column of zeros may yet hold a 1."""
    if not sample.size:
        raise InputError("The sample is empty.")
    largest = np.max(np.abs(sample.astype(float)), 0 if sample.ndim == 2 else None)
    return np.where(largest > 0, largest * 2**HEADROOM_BITS, 1)


def check(name: str, array: Array, limits: Array, first_row: int) -> None:
    limits = limits if limits.shape == array.shape[1:] else limits.max()
    if (far := np.abs(array) > limits).any():
        index = np.argwhere(far)[0].tolist()
        place = f"row {first_row + index[0] + 1}, column {index[1] + 1}" if len(index) == 2 else f"index {index}"
        message = f"{name!r} holds a value over {2**HEADROOM_BITS} times the largest in the sample."
        raise RangeError(message, private=f"The first is at {place}.")


def some_rows(inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Evenly spread."""
    step = max(sum(each.size for each in inputs.values()) // _MOST_VALUES, 1)
    return {name: each[::step] if each.ndim and step > 1 else each for name, each in inputs.items()}


def _agree(result: Array, expected: Array) -> bool:
    if expected.dtype.kind != "f":
        return np.array_equal(result, expected)
    return bool(np.all(np.abs(result - expected) <= _TOLERANCE * np.maximum(1, np.abs(expected))))


def narrower(outputs: Callable[[DType], dict[str, Array]], wide: DType) -> DType:
    """The most precise 64-bit dtype that holds the sample with room to spare, if it gives the results of `wide`."""
    expected = outputs(wide)
    for integ in range(8, 27, 2):
        frac = (62 - integ) // 2
        try:
            results = outputs(fixed(integ - HEADROOM_BITS, frac))
        except MooseError:
            continue
        return fixed(integ, frac) if all(_agree(results[name], expected[name]) for name in expected) else wide
    return wide
