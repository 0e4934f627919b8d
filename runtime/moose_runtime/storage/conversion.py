"""This module converts a user's value to the layout that a graph expects."""

from __future__ import annotations

from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from moose_runtime.errors import InputError
from moose_runtime.storage.shares.share import Share
from moose_runtime.values import Array, Layout, text_to_array


def _as_array(value: Any, what: str) -> Array:
    """Return `value` as an array of numbers, or raise an `InputError` that calls it `what`."""
    try:
        array = np.asarray(value)
        if isinstance(value, list | tuple) and array.dtype == np.float64 and np.max(array, initial=0) >= 2**63:
            with suppress(OverflowError):  # NumPy makes floats of a mix of small integers and huge ones
                if all(isinstance(item, int | np.integer) for item in np.array(value, object).flat):
                    array = np.array(value, np.uint64)
        if array.dtype == object and all(isinstance(item, int | float | np.number) for item in array.flat):
            array = array.astype(np.float64)  # a data frame of mixed dtypes, or integers past 64 bits
    except (ValueError, TypeError, OverflowError):
        array = np.empty(0, object)
    if array.dtype.kind not in "biuf" or np.ma.is_masked(value):
        raise InputError(f"{what} is not a full, rectangular array of numbers.")
    return array


@lru_cache(64)  # NumPy works a name out each time, in Python
def _dtype_name(dtype: np.dtype[Any]) -> str:
    """Return a dtype's name in a layout. Floats of other widths than 32 and 64 bits count as float64."""
    return "float64" if dtype.kind == "f" and dtype.itemsize not in (4, 8) else dtype.name


def describe(value: Any, what: str) -> Layout:
    """Return the layout of a share, a string, or anything that NumPy makes an array of. Errors call it `what`."""
    if isinstance(value, Share):
        return Layout(value.dtype, value.shape)
    if isinstance(value, str):
        return Layout("text", text_to_array(value).shape)
    array = _as_array(value, what)
    return Layout(_dtype_name(array.dtype), array.shape)


def shape_checked(value: Any, layout: Layout, what: str) -> Array:
    """Return `value` as an array in its own dtype. It must match `layout` in shape, and in whether it is text."""
    if isinstance(value, str) != (layout.dtype == "text"):
        raise InputError(f"{what} is not {'text' if layout.dtype == 'text' else 'an array of numbers'}.")
    array = text_to_array(value) if isinstance(value, str) else _as_array(value, what)
    if array.shape != layout.shape:
        raise InputError(f"{what} does not have shape {layout.shape}.", private=f"Its shape is {array.shape}.")
    return array


def to_layout(value: Any, layout: Layout, what: str) -> Array:
    """Return `value` as an array of `layout`. Floats may round, but no other conversion may change a number."""
    array = shape_checked(value, layout, what)
    if layout.dtype == "text" or array.dtype == layout.dtype:
        return array
    if np.can_cast(array.dtype, layout.dtype):  # NumPy holds the cast to be safe, so no value is checked
        return array.astype(layout.dtype)
    with np.errstate(all="ignore"):
        converted = array.astype(layout.dtype)
        if converted.dtype.kind == "f":
            faithful = np.isfinite(converted) == np.isfinite(array)
        else:
            faithful = (converted == array) & (converted.astype(array.dtype) == array)
    if not faithful.all():
        example = array[~faithful].flat[0]
        raise InputError(f"{what} holds a value that {layout.dtype} cannot.", private=f"The first is {example}.")
    return converted
