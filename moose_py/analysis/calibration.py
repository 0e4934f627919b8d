"""Chooses a dtype from a sample of typical rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from moose_py.analysis.coarse import HEADROOM_BITS
from moose_py.ir.dtypes import DType, fixed
from moose_runtime.errors import InputError, MooseError
from moose_runtime.values import Array

_TOLERANCE = 2e-5  # on the sample, so that other rows stay within 1e-4
_MOST_VALUES = 1 << 16  # of the sample that are run


def extremes(sample: Array) -> Array:
    """Return the least and the greatest value of each column of a table of floats, or else of the whole array."""
    if not sample.size:
        raise InputError("The sample is empty.")
    axis = 0 if sample.ndim == 2 and sample.dtype.kind == "f" else None
    return np.array([sample.min(axis), sample.max(axis)], float)


def evenly_spread_rows(inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Return evenly spread rows of the sample, few enough to run quickly."""
    step = max(sum(each.size for each in inputs.values()) // _MOST_VALUES, 1)
    return {name: each[::step] if each.ndim and step > 1 else each for name, each in inputs.items()}


def agree(result: Array, expected: Array) -> bool:
    """Return whether labels are equal, or scores are within the tolerance."""
    if expected.dtype.kind != "f":
        return np.array_equal(result, expected)
    return bool(np.all(np.abs(result - expected) <= _TOLERANCE * np.maximum(1, np.abs(expected))))


def narrowest_dtype(outputs: Callable[[DType], dict[str, Array]], wide: DType, holds: Callable[[DType], bool]) -> DType:
    """Return the most precise dtype of the 64-bit ring that suits a sample, or else `wide`.

    `outputs` runs the sample in a dtype, and `holds` is the caller's own condition. A dtype suits if it leaves integer
    bits to spare over the sample, and gives the results that `wide` gives.
    """
    expected = outputs(wide)
    for integ in range(8, 27, 2):
        frac = (62 - integ) // 2
        if not holds(fixed(integ, frac)):
            continue
        try:
            results = outputs(fixed(integ - HEADROOM_BITS, frac))
        except MooseError:
            continue
        return fixed(integ, frac) if all(agree(results[name], expected[name]) for name in expected) else wide
    return wide
