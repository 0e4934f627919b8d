"""Does the client's part in a prediction, which a deployed model's manifest publishes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from moose_py.frontends.onnx import Port
from moose_py.frontends.onnx.client import ClientSide, Feed
from moose_py.frontends.onnx.handlers.context import HandlerContext
from moose_py.frontends.trees.forest import CODE_DTYPE
from moose_py.ir.dtypes import DType
from moose_runtime.errors import InputError, RangeError, out_of_range
from moose_runtime.values import Array

# For each feed, None or the lowest and the highest values that are accepted: two rows, or two numbers for all columns.
Ranges = Sequence[Array | None]

T = TypeVar("T")


def as_arguments(feeds: Sequence[T]) -> dict[str, T]:
    """Return the feeds under the names of a prediction's arguments."""
    return {f"input_{number}": each for number, each in enumerate(feeds)}


def _first_fault(faults: Array, first_row: int, columns: Sequence[str] | None) -> str:
    """Return a sentence that locates the first true element of `faults`."""
    index = np.argwhere(faults)[0].tolist()
    if len(index) == 2:
        name = f" ({columns[index[1]]!r})" if columns and len(columns) == faults.shape[1] else ""
        return f"The first is at row {first_row + index[0] + 1}, column {index[1] + 1}{name}."
    if index:
        index[0] += first_row
    return f"The first is at index {index}."


@dataclass(frozen=True)
class Interface:
    """The steps by which a client turns inputs into a program's arguments, and its results into outputs.

    A feed is an array that the client shares: an input, or what the client's own steps make of the inputs.
    """

    client: ClientSide  # the model's inputs, and the steps that turn them into feeds
    dtype: DType  # in which floats are shared
    ranges: Ranges = ()
    outputs: Sequence[Port] = ()  # those whose dtype the model states
    labels: Mapping[str, Array] = field(default_factory=dict)  # the classes of each output that is revealed as an index

    def dtypes(self, feeds: Sequence[Array]) -> list[DType]:
        """Return the dtype in which each feed is shared."""
        # `dtype_for` gives floats the dtype of the context, and lets other arrays keep their own.
        pairs = zip(self.client.feeds, feeds, strict=True)
        return [
            HandlerContext(CODE_DTYPE if feed.coded else self.dtype, 0).dtype_for(array.dtype) for feed, array in pairs
        ]

    def feeds(self, inputs: Mapping[str, Array], first_row: int = 0) -> list[Array]:
        """Return the feeds for these inputs, or raise `RangeError` if one exceeds its range or its dtype."""
        feeds = self.client.prepare(inputs)
        for feed, array, ends in zip(self.client.feeds, feeds, self.ranges, strict=False):  # there may be no ranges
            if ends is None:
                continue
            if ends.shape[1:] != array.shape[1:]:  # without a range for each column, the outermost ends hold for all
                ends = np.array([ends.min(), ends.max()])
            if (far := (array < ends[0]) | (array > ends[1])).any():
                low, high = (np.broadcast_to(end, array.shape)[far][0] for end in ends)
                advice = (
                    f"There, {low:.4g} to {high:.4g} is accepted. "
                    "If the row is right, deploy or calibrate the model with a sample (--sample) that has such rows."
                )
                raise self._refusal(feed, "outside the range that the model takes", far, first_row, advice)
        for feed, array, dtype in zip(self.client.feeds, feeds, self.dtypes(feeds), strict=True):
            if dtype.is_fixedpoint and (unfit := ~(np.abs(array) < 2.0**dtype.integ)).any():  # NaN is unfit too
                advice = out_of_range(float(np.max(np.abs(array))), dtype.integ, dtype.frac).private
                raise self._refusal(feed, f"that {dtype} cannot", unfit, first_row, str(advice))
        return feeds

    def _refusal(self, feed: Feed, fault: str, faults: Array, first_row: int, advice: str) -> RangeError:
        """Return the error for the `faults` in a feed. Only the rows' owner is told where they are."""
        # The importer names a value that it adds after one of the model's own, with a NUL and a word appended.
        name, where = feed.name.partition("\0")[0], _first_fault(faults, first_row, self.client.column_names(feed.name))
        return RangeError(f"{name!r} holds a value {fault}.", private=f"{where} {advice}")

    def finished(self, results: Mapping[str, Array]) -> dict[str, Array]:
        """Return some or all of a program's results as the model's outputs: with named classes, in its dtypes."""
        outputs = dict(results)
        for name in filter(results.__contains__, self.labels):
            index, labels = outputs[name].astype(np.int64), self.labels[name]
            if ((index < -len(labels)) | (index >= len(labels))).any():
                raise InputError(f"An index for the output {name!r} lies outside its {len(labels)} values.")
            outputs[name] = np.asarray(labels[index], labels.dtype)
        ports = [port for port in self.outputs if port.dtype and port.name in results]
        return outputs | {port.name: outputs[port.name].astype(port.dtype, copy=False) for port in ports}
