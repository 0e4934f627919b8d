"""Tracing each value on the client's side back to the user's column that it comes from, so that messages can name it.

The columns' numbers go through the client's steps in place of a row.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import cycle
from typing import NamedTuple

import numpy as np

from moose_py.frontends.onnx.client import ClientSide
from moose_py.frontends.onnx.evaluation import evaluate
from moose_py.frontends.onnx.steps import EXTRACTOR, Step
from moose_runtime.errors import MooseError
from moose_runtime.values import Array

ENCODERS = ("CategoryMapper", "LabelEncoder", "OneHotEncoder")

# The ops of ONNX through which a column can be followed.
_ELEMENTWISE = ("Cast", "Equal", "Identity", "Imputer", "IsInf", "IsNaN", "Less", "Not", "Scaler", "Where", *ENCODERS)
_MOVING = (EXTRACTOR, "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze")


class Origin(NamedTuple):
    """The user's column that one element of a value comes from."""

    column: int  # among those of all inputs together
    is_encoded: bool  # whether an encoder of categories lies between


def widths(client: ClientSide) -> list[int]:
    """Return how many columns each input has: none if it is no table."""
    open_width = len(client.columns or ()) if len(client.inputs) == 1 else 0
    shapes = [(None, None) if port.shape is None else port.shape for port in client.inputs]  # unknown: take for a table
    shapes = [(*shape, 1) if len(shape) == 1 else shape for shape in shapes]  # a vector is one column
    return [(shape[1] or open_width) if len(shape) == 2 else 0 for shape in shapes]


def column_titles(client: ClientSide) -> list[str | None]:
    """Return the name of each column of all inputs together, or None where it has only its position."""
    counts = widths(client)
    if client.columns and len(client.columns) == sum(counts):
        return list(client.columns)
    if len(counts) == 1 and counts[0] != 1:
        return [None] * counts[0]
    return [
        port.name if count == 1 else f"{port.name}[{index}]"
        for port, count in zip(client.inputs, counts, strict=True)
        for index in range(count)
    ]


def _results(client: ClientSide, step: Step, given: Mapping[str, Array]) -> dict[str, Array]:
    """Return the outputs of one step by name, or none if the step fails on these values."""
    with suppress(MooseError):  # it does not take a row alone
        values = evaluate([step], client.opsets, {name: given[name] for name in step.inputs if name})
        return {name: values[name] for name in step.outputs if name in values}
    return {}


def origins(client: ClientSide) -> dict[str, list[Origin]]:
    """Return the origin of each element of one row, for the values in which no columns are mixed."""
    rows, start = client.inputs[0].fixed_rows or 1, 0
    constants = dict(client.weights)
    # Each element here is an `Origin` as one number, so that steps can move it: 2 * column, plus 1 if it is encoded.
    found: dict[str, Array] = {}
    for port, width in zip(client.inputs, widths(client), strict=True):
        numbers = np.tile(2 * np.arange(start, start + width), (rows, 1))
        start += width
        if width:
            found[port.name] = numbers[:, 0] if port.shape and len(port.shape) == 1 else numbers
    for step in client.steps:
        varying = [name for name in step.inputs if name and name not in constants]
        joins = step.op == "Concat" and varying == list(step.inputs)
        if not varying:
            constants |= _results(client, step, constants)
        elif not all(name in found for name in varying):
            continue
        elif joins or (step.op in _MOVING and varying == [step.inputs[0]]):
            found |= _results(client, step, ChainMap(found, constants))
        elif step.op in _ELEMENTWISE and all(np.array_equal(found[x] // 2, found[varying[0]] // 2) for x in varying):
            result = (found[varying[-1]] | 1) if step.op in ENCODERS else found[varying[-1]]
            if step.op == "OneHotEncoder":
                count = len(step.attributes.get("cats_strings") or step.attributes["cats_int64s"])
                result = np.repeat(result[..., None], count, -1)
            found[step.outputs[0]] = result
    return {
        name: [Origin(number // 2, bool(number % 2)) for number in each.ravel()[: each.size // rows].tolist()]
        for name, each in found.items()
    }


def _title(origin: Origin, titles: Sequence[str | None]) -> str:
    title = titles[origin.column] or f"column {origin.column + 1}"
    return f"{title} (encoded)" if origin.is_encoded else title


def ranges_by_column(client: ClientSide, ranges: Sequence[Array | None]) -> list[tuple[str, float, float]]:
    """Return the title and the ends of each range of the feeds, in the order of the inputs' columns.

    A column that is shared in several forms has the range that all of them accept.
    """
    found, titles = origins(client), column_titles(client)
    spans: dict[tuple[int, str], tuple[float, float]] = {}  # by a column's position and title
    for feed, ends in zip(client.feeds, ranges, strict=False):
        if ends is None:
            continue
        pairs = ends.reshape(2, -1).T.tolist()  # a low and a high end for each element of a row, or one pair for all
        sources, name = found.get(feed.name), feed.name.partition("\0")[0]  # the importer's suffixes start with a NUL
        if sources and len(pairs) in (1, len(sources)):
            keys = [(each.column, _title(each, titles)) for each in sources]
        else:  # the feed's columns cannot be traced, so they go under its own name, after all the others
            keys = [(len(titles), f"{name}[{index}]" if len(pairs) > 1 else name) for index in range(len(pairs))]
        for key, (low, high) in zip(keys, cycle(pairs)):
            known = spans.get(key, (low, high))
            spans[key] = max(low, known[0]), min(high, known[1])
    return [(title, *spans[column, title]) for column, title in sorted(spans, key=lambda key: key[0])]
