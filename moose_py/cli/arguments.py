"""Reads the arguments of a computation from the words of a command line."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from moose_py.artifacts.file_errors import reading
from moose_py.cli.files import read_array
from moose_py.cli.source_options import assignments
from moose_py.cli.terminal import say
from moose_py.ir.limits import MOST_ELEMENTS
from moose_py.ir.text import printable
from moose_runtime.errors import InputError
from moose_runtime.storage.numpy_files import read_npz
from moose_runtime.values import Array, Shape


class ArgumentSpec(NamedTuple):
    """The shape and kind that a source declares for one of its arguments, and whether it must be given."""

    shape: tuple[int | None, ...] | None = None
    kind: Literal["tensor", "text", "shape"] = "tensor"
    needed: bool = True


def read_shape(text: str) -> Shape:
    """Read a shape that is written as `4,3`, `(4, 3)` or `4x3`."""
    words = text.strip("()[] ").replace("x", ",").replace(",", " ").split()
    if not all(word.isascii() and word.isdigit() and len(word) < 14 for word in words) or len(words) > 32:
        raise InputError(f"{text!r} is not a shape such as 4,3.")
    if math.prod(max(int(word), 1) for word in words) > MOST_ELEMENTS:
        raise InputError(f"A tensor has at most 2^40 elements, and shape {text} has more.")
    return tuple(map(int, words))


def _read_file(path: Path, last_row_is_data: bool = False) -> dict[str, Array] | Array:
    with reading(path):
        return read_npz(path) if path.suffix.lower() == ".npz" else read_array(path, last_row_is_data)


def _read_value(name: str, spec: ArgumentSpec, word: str, last_row_is_data: bool) -> Any:
    """Return the value that a word gives an argument: a text, a shape, a number, or the contents of a file."""
    if spec.kind != "tensor":
        return word if spec.kind == "text" else read_shape(word)
    if not word:
        raise InputError(printable(f"Argument `{name}` needs a file or a number after the `=`."))
    if not os.path.exists(word):
        if word.lower() in ("true", "false"):
            return word.lower() == "true"
        for number in (int, float):
            with suppress(ValueError):
                return number(word)
    path = Path(word)
    array = _read_file(path, last_row_is_data)
    if isinstance(array, dict):
        if name not in array and len(array) != 1:
            raise InputError(f"{path.name} holds {len(array)} arrays, and none is called {name}.")
        return array[name] if name in array else next(iter(array.values()))
    # A table is a matrix, unless the argument is known to have fewer axes.
    if path.suffix.lower() != ".npy" and 1 in array.shape:
        if spec.shape is None:
            say(f"{path.name} is read as a matrix of shape {array.shape}. For a vector, declare shape=(None,).")
        elif len(spec.shape) < 2:
            is_scalar = spec.shape == () and array.size == 1
            return array.reshape(() if is_scalar else -1)
    return array


def read_arguments(
    specs: Mapping[str, ArgumentSpec],
    words: Sequence[str],
    shapes: Sequence[str] | None,
    last_row_is_data: bool = False,
    may_lack: bool = False,
) -> tuple[dict[str, Any], bool]:
    """Return the arguments by name, and whether all are real values and not stand-ins for a shape.

    Words of the form NAME=VALUE go to their arguments, and the others in order to the rest. `shapes` has the words of
    --shape, and is None if the command needs real values. Otherwise zeros stand for an argument that has a shape there,
    or that declares its whole shape. With `may_lack`, an argument that is not given is left out.
    """
    values: dict[str, Any] = {}
    unnamed: list[str | Array] = []
    listed = printable(", ".join(specs)) or "none"

    def give(name: str, value: Any) -> None:
        if name not in specs and name.partition("/")[0] not in specs:  # `KEY/...` names a share of the argument KEY
            raise InputError(f"There is no argument {name!r}. The arguments are: {listed}.")
        if name in values:
            raise InputError(f"Argument `{name}` is given twice.")
        values[name] = value

    for word in words:
        name, equals, rest = word.partition("=")
        if equals and not os.path.exists(word):
            give(name, _read_value(name, specs[name], rest, last_row_is_data) if name in specs else None)
        elif word.lower().endswith(".npz") and isinstance(arrays := _read_file(Path(word)), dict):
            in_order = list(arrays) == [f"arr_{number}" for number in range(len(arrays))]  # as np.savez names them
            if (in_order or len(arrays) == 1) and not arrays.keys() <= specs.keys():
                unnamed += arrays.values()
            else:
                for key, array in arrays.items():
                    give(key, array)
        else:
            unnamed.append(word)
    for name, shape in assignments(shapes or (), "--shape NAME=4,3").items():
        give(name, np.broadcast_to(False, read_shape(shape)))
    given = {name.partition("/")[0] for name in values} | set(values)
    remaining = [name for name in specs if name not in given]
    if len(unnamed) > len(remaining):
        raise InputError(f"There are more inputs than arguments. The arguments are: {listed}.")
    for name, each in zip(remaining, unnamed, strict=False):
        values[name] = _read_value(name, specs[name], each, last_row_is_data) if isinstance(each, str) else each
    missing = [name for name in remaining[len(unnamed) :] if specs[name].needed and not may_lack]
    for name in missing:
        known = specs[name].shape
        if shapes is None or known is None or None in known:
            other = "" if shapes is None else f", or as --shape {name}=..."
            raise InputError(printable(f"Argument `{name}` is missing. Give it as {name}=FILE{other}."))
        values[name] = np.broadcast_to(False, [size or 0 for size in known])
    return values, not shapes and not missing
