"""The ai.onnx.ml ops whose reference implementation departs from onnxruntime, for a client to run in the clear.

They round as onnxruntime does, since a forest may follow.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from moose_runtime.values import Array

_DEFAULTS = {
    "floats": ("float", -0.0, np.float32),
    "int64s": ("int64", -1, np.int64),
    "strings": ("string", "_Unused", object),
}


def _scaler(x: Array, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Array:
    x = x if x.dtype == np.float64 else x.astype(np.float32)
    return np.asarray((x - np.array(offset, np.float32)) * np.array(scale, np.float32), np.float32)


def _normalizer(x: Array, norm: str = "MAX") -> Array:
    x = x.astype(np.float32)
    terms = {"MAX": x, "L1": np.abs(x), "L2": x * x}[norm]
    size = x.max(-1, keepdims=True) if norm == "MAX" else np.cumsum(terms, -1)[..., -1:]  # summed in order
    return np.where(size == 0, x, np.copysign(np.sqrt(terms / size), x) if norm == "L2" else x / size)


def _label_encoder(x: Array, matches_nan: bool, **attributes: Any) -> Array:
    [keys] = [np.asarray(value, object).tolist() for name, value in attributes.items() if name.startswith("keys_")]
    [(kind, values)] = [(name[7:], value) for name, value in attributes.items() if name.startswith("values_")]
    if kind == "tensor":
        kind, dtype = {"f": "floats", "O": "strings"}.get(values.dtype.kind, "int64s"), values.dtype
    else:
        dtype = _DEFAULTS[kind][2]
    name, default, _ = _DEFAULTS[kind]
    default = attributes.get("default_tensor", attributes.get(f"default_{name}", default))
    places = {key if key == key else None: place for place, key in enumerate(keys)}
    index = [places.get(each if each == each or not matches_nan else None, -1) for each in x.ravel().tolist()]
    table: Array = np.array([*values, np.ravel(default).item()], dtype)
    return np.asarray(table[np.array(index, int)].reshape(x.shape))


def _one_hot_encoder(x: Array, cats_int64s: Any = (), cats_strings: Any = (), zeros: int = 1) -> Array:
    categories = cats_int64s or cats_strings
    places = {category: place for place, category in enumerate(categories)}
    keys = (x.astype(np.int64) if cats_int64s else x).ravel().tolist()
    index = np.array([places.get(key, -1) for key in keys], int)
    if not zeros and (index < 0).any():
        raise ValueError(f"{x.ravel().tolist()[index.argmin()]!r} is not one of its categories")
    return np.asarray(np.equal.outer(index.reshape(x.shape), np.arange(len(categories))), np.float32)


AS_ONNXRUNTIME: dict[str, Callable[..., Array]] = {
    "LabelEncoder": _label_encoder,
    "Normalizer": _normalizer,
    "OneHotEncoder": _one_hot_encoder,
    "Scaler": _scaler,
}
