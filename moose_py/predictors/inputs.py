"""What a user passes to `predict`, as the arrays that a model takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from moose_py.frontends.onnx import Model, Port
from moose_py.frontends.onnx.client import ClientSide
from moose_runtime.errors import InputError
from moose_runtime.storage import describe, to_layout
from moose_runtime.values import Array, Layout, Shape


def check_shape(port: Port, shape: Shape) -> None:
    """Any number of rows will do."""
    if port.shape is None:
        return
    fits = (want in (None, got) for want, got in zip(port.shape[1:], shape[1:], strict=True))
    if len(shape) == len(port.shape) and all(fits):
        return
    if len(shape) == len(port.shape) == 2:
        raise InputError(f"The model takes {port.shape[1]} features, and the input has {shape[1]}.")
    wanted = ", ".join("any" if size is None else str(size) for size in port.shape)
    raise InputError(f"The model's input {port.name!r} has shape ({wanted}), and what was given has {shape}.")


def _simplified(name: Any) -> str:
    return "".join(letter if letter.isalnum() else "_" for letter in str(name).casefold()).strip("_")


class NamedRows(np.ndarray[Any, Any]):
    """A table from a file, with the names of its columns."""

    names: Sequence[str] | None = None


def column_names(x: Any) -> list[str] | None:
    """Of a data frame or a file, if they are distinct words."""
    names = list((x.names or ()) if isinstance(x, NamedRows) else getattr(x, "columns", ()))
    words = all(isinstance(name, str) and name for name in names)
    return names if names and words and len(set(names)) == len(names) else None


def match_names(wanted: Sequence[str], given: Sequence[Any]) -> list[Any]:
    """Exactly, or else apart from case and punctuation, which exporters change."""
    loosely: dict[str, list[Any]] = {}
    for name in given:
        loosely.setdefault(_simplified(name), []).append(name)
    candidates = [loosely.get(_simplified(name), []) for name in wanted]
    found = [[each for each in some if each == name] or some for name, some in zip(wanted, candidates, strict=True)]
    if missing := [name for name, some in zip(wanted, found, strict=True) if len(some) != 1]:
        raise InputError(f"The model takes columns by name, and these are missing or not unique: {', '.join(missing)}.")
    return [some[0] for some in found]


def _check_whole(port: Port, given: Array, what: str) -> None:
    if np.dtype(port.dtype).kind in "iu" and given.dtype.kind == "f" and (faults := given != np.floor(given)).any():
        where = f"The first is in row {np.argwhere(faults)[0, 0] + 1}."
        raise InputError(f"{what} takes whole numbers, and a value is missing or has a fraction.", private=where)


def _as_input(port: Port, value: Any) -> Array:
    """Rounded to the model's own dtype, as onnxruntime would need it."""
    what = f"The input {port.name!r}"
    if port.dtype == object:
        array = np.asarray(value, object).astype(str).astype(object)
    elif type(value) is np.ndarray and value.dtype == port.dtype:
        array = value
    else:
        if any(type(each).__module__.startswith("pandas") for each in np.ravel(getattr(value, "dtypes", ()))):
            with suppress(TypeError, ValueError):  # nullable columns, whose NA is not a number
                value = value.to_numpy(float, na_value=np.nan) if value.isna().to_numpy().any() else value
        shape = describe(np.asarray(value) if isinstance(value, str) else value, what).shape
        _check_whole(port, np.atleast_1d(value), what)
        array = to_layout(value, Layout(np.dtype(port.dtype).name, shape), what)
    array = array[:, None] if array.ndim == 1 and port.shape and port.shape[1:] == (1,) else array
    check_shape(port, array.shape)
    return array


def model_inputs(model: Model | ClientSide, x: Any) -> dict[str, Array]:
    ports, is_frame = model.inputs, hasattr(x, "columns")
    if is_frame and len(ports) == 1:
        values = [x[match_names(model.columns, list(x.columns))] if model.columns else x]
    elif is_frame or isinstance(x, Mapping) or len(ports) > 1:
        given = list(x.columns if is_frame else x if isinstance(x, Mapping) else ())
        names = model.columns if is_frame and model.columns and len(model.columns) == len(ports) else None
        values = [x[name] for name in match_names(names or [port.name for port in ports], given)]
    else:
        values = [x]
    return {port.name: _as_input(port, value) for port, value in zip(ports, values, strict=True)}
