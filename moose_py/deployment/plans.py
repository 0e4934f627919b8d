"""Plans a deploy on the owner's machine: chooses batch sizes, a dtype and ranges, and traces the public graphs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from moose_py.analysis import calibration
from moose_py.analysis.calibration import SPLITS, PrecisionCheck
from moose_py.analysis.ranges import RangeCheck
from moose_py.artifacts.interface import Ranges, as_arguments
from moose_py.artifacts.manifest import ModelManifest, graph_digest
from moose_py.deployment.allowed_graphs import check_graph
from moose_py.deployment.input_ranges import WIDEST, RangeProber
from moose_py.deployment.sharing import Weight, with_stored_weights
from moose_py.dsl.boundary import CALLER
from moose_py.errors import ModelError
from moose_py.frontends.onnx import Port
from moose_py.frontends.public import PublicValue, recording, summary
from moose_py.ir.dtypes import DType
from moose_py.ir.graph import Graph
from moose_py.predictors import batches
from moose_py.predictors.base import Predictor
from moose_py.predictors.columns import column_names, header_may_be_a_row
from moose_py.predictors.inputs import model_inputs
from moose_runtime.errors import ConfigurationError, DomainError, InputError, MooseError, RangeError
from moose_runtime.values import Array

_BATCH_STEP = 8  # the ratio of one default batch size to the one before
_PROBED_ROWS = 64  # in the batches on which ranges are tried
_MOST_BATCH_SIZES = 16
_MOST_BATCH_ROWS = 1 << 20
_MOST_BATCH_VALUES = 1 << 28  # in any one tensor
_SMALL_BATCHES = 16  # of values near 1e-6, on which a model without a sample is tried


@dataclass(frozen=True)
class Plan:
    """All that a deploy will send: the public manifest and graphs, and the weights that it will share."""

    manifest: ModelManifest
    graphs: Mapping[int, Graph]  # by batch size
    weights: Mapping[str, Weight]  # by key
    ranges_hold: bool  # whether the model was seen not to overflow at the corners of its inputs' ranges
    warnings: Sequence[str] = ()  # for the owner
    exceptions: Sequence[PublicValue] = ()  # all that a private model's weights have put into the manifest and graphs


def _varied(x: Array, spread: float, rng: np.random.Generator) -> Array:
    """Return rows that differ from `x` and from each other, with floats up to `spread` times their size apart.

    Integers may be indices, so they change only to 0, or with a spread of 1 also to 1.
    """
    if x.dtype.kind == "f":
        return np.asarray(x + spread * rng.random(x.shape) * np.where(x == 0, 1, x))
    changed = rng.random(x.shape) < 0.5
    changed[0], changed[1] = False, True  # one row stays as it is, and one is replaced whole
    replacement = np.where(x == 0, 1, 0).astype(x.dtype) if spread == 1 else np.zeros_like(x)
    return np.where(changed, replacement, x)


def _column_count(ports: Sequence[Port]) -> int | None:
    """Return how many columns a model with these inputs takes, or None if it leaves that open."""
    if len(ports) > 1:  # each input is one column
        return len(ports)
    if not (shape := ports[0].shape):
        return None
    return shape[1] if len(shape) > 1 else 1


def _check_column_names(predictor: Predictor) -> None:
    """Refuse a predictor that names a column twice, or names more or fewer columns than it takes."""
    names, count = predictor.interface.client.columns, _column_count(predictor.interface.client.inputs)
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise ModelError(f"The column {repeated[0]!r} is named more than once. Name each of the model's columns once.")
    if names and count not in (None, len(names)):
        raise ModelError(f"The model takes {count} features, and {len(names)} columns are named.")


def _with_sample_columns(predictor: Predictor, sample: Any) -> Predictor:
    """Return the predictor with the sample's column names, if it has none of its own and they fit its input."""
    if names := column_names(sample):
        may_be_a_row = header_may_be_a_row(sample)
    else:  # `calibrate` keeps a sample as arrays, and its names apart from those
        names, may_be_a_row = list(predictor.sample_columns or ()), predictor.sample_header_may_be_a_row
    ports = predictor.interface.client.inputs
    takes_one_table = len(ports) == 1 and (not ports[0].shape or len(ports[0].shape) == 2)
    names_fit = names and takes_one_table and _column_count(ports) in (None, len(names))
    if predictor.interface.client.columns or not names_fit:
        return predictor
    if may_be_a_row:
        raise InputError(
            "The sample's header reads as values, and may be its first row, which the deploy would publish. "
            "Read it without a header, or name the model's columns with --columns or predictor.variant(columns=...)."
        )
    return predictor.variant(columns=names)


class _DeployPlanner:
    """Makes a deploy's choices by trying the model in floats on the sample, or else on rows of zeros."""

    def __init__(self, predictor: Predictor, parties: Sequence[str], sample: Any) -> None:
        self.predictor, self._parties = predictor, parties
        self._client_side = predictor.interface.client  # the model's inputs, and the steps that turn them into feeds
        self._sample = None if sample is None else model_inputs(self._client_side, sample)
        if self._sample is None:
            feeds = self._client_side.blank(1)
        else:  # if the dtype is yet to be chosen, the one with the most integer bits refuses the fewest rows
            dtype = max(SPLITS, key=lambda each: each.integ) if predictor.adapts else predictor.dtype
            feeds = replace(predictor.interface, ranges=(), dtype=dtype).feeds(self._sample)
        if not feeds:
            raise ModelError("The model leaves the shape of a row open. Give a sample of its inputs.")
        if not all(each.ndim and len(each) == len(feeds[0]) > 0 for each in feeds):
            raise InputError("To be deployed, a model needs inputs that have the same number of rows, at least one.")
        self._feeds, self._extremes = feeds, [calibration.extremes(each) for each in feeds]

    def _example(self, count: int) -> list[Array]:
        """Return feeds of `count` rows, taken evenly from the sample."""
        return [each[np.linspace(0, len(each) - 1, count, dtype=int)] for each in self._feeds]

    def _trace(self, feeds: Sequence[Array]) -> Graph:
        return self.predictor.trace(feeds, self._parties, CALLER.name)

    def graph(self, rows: int) -> Graph:
        """Return the model's graph for a batch of so many rows."""
        return self._trace(self._example(rows))

    def batch_sizes(self) -> list[int]:
        """Return the default batch sizes: the one that the model is exported for, or else all powers of 8 that fit."""
        if size := self._client_side.inputs[0].fixed_rows:
            return [size]
        most = batches.most_rows(self.graph(1))
        return [_BATCH_STEP**power for power in range(most.bit_length()) if _BATCH_STEP**power <= most]

    def check_batch_size(self, size: int) -> None:
        """Refuse a batch size at which some tensor would be too large."""
        rows = self._client_side.inputs[0].fixed_rows or 1
        width = max(batches.largest_value(self.graph(rows)) // rows, 1)
        if size * width > _MOST_BATCH_VALUES:
            raise ConfigurationError(
                f"A batch of {size:,} rows makes a tensor of {size * width:,} values, and the limit is "
                f"{_MOST_BATCH_VALUES:,}. This model takes batches of up to {_MOST_BATCH_VALUES // width:,} rows."
            )

    def can_pad(self) -> bool:
        """Return whether the model treats each row by itself, so that a batch may be filled up with copies."""
        if self.predictor.is_tabular:
            return True
        if self._client_side.inputs[0].fixed_rows or self.predictor.mixes_rows:
            return False

        def in_floats(feeds: batches.Inputs) -> Mapping[str, Array]:
            return RangeCheck(self._trace(list(feeds.values()))).run(feeds)

        rng, feeds = np.random.default_rng(0), self._example(3)
        # Copies of one row would hide that rows affect each other. If varied rows fail, they are varied less.
        for spread in (1, 1e-3):
            try:
                return batches.is_rowwise(as_arguments([_varied(x, spread, rng) for x in feeds]), in_floats)
            except (RangeError, DomainError) as error:
                fault = error
        advice = "Give it a sample of its inputs, or a wider dtype." if self._sample is None else "Try a wider dtype."
        raise ModelError(f"The model fails on the rows that a deploy tries it with. {advice}\n{fault}")

    def _prober(self, rows: int) -> RangeProber:
        return RangeProber(self.graph(rows), self._client_side.feeds, self._example(rows))

    def calibrate(self, rows: int) -> None:
        """Calibrate the predictor on the sample, if there is one, to a dtype that holds the sample's ranges too."""

        def holds(dtype: DType) -> bool:
            if not self.predictor.private and dtype.bits == 64:  # its clients look for overflow themselves
                return True
            try:
                other = self.predictor.variant(dtype=dtype)
                prober = _DeployPlanner(other, self._parties, self._sample)._prober(rows)
            except MooseError:
                return False
            return prober.holds(prober.with_headroom(self._extremes))

        if self._sample is not None:
            self.predictor.calibrate(self._sample, holds=holds)

    def ranges(self, rows: int) -> tuple[Ranges, bool]:
        """Return the ranges of a private model's feeds, and whether it was seen not to overflow within them."""
        prober = self._prober(rows)
        if self._sample is None:
            if (widest := prober.widest(self.predictor.dtype.integ)) is None:
                advice = "Give a sample of its inputs (--sample), from which to choose its ranges and its dtype."
                raise ModelError(f"The model holds no range of inputs around zero. {advice}\n{prober.last_fault()}")
            return widest, True
        prober.check.run(as_arguments(prober.example))  # raises if the sample itself overflows
        return prober.around(self._extremes)

    def _rounds_small_rows(self, rows: int) -> bool:
        """Return whether the dtype's rounding changes the results for rows of values near 1e-6, or such rows fail."""
        rng, feeds = np.random.default_rng(0), list(zip(self._client_side.feeds, self._example(rows), strict=True))

        def small_rows() -> batches.Inputs:
            scale = 10 ** rng.uniform(-6, -4.5)
            return as_arguments(
                [x if feed.coded or x.dtype.kind != "f" else scale * rng.random(x.shape) for feed, x in feeds]
            )

        try:
            check = PrecisionCheck(self.graph(rows), self.predictor.dtype, rounded=True)
            return not all(check.keeps_labels(small_rows()) for _ in range(_SMALL_BATCHES))
        except (RangeError, DomainError):
            return True

    def exceptions(self, ranges: Ranges) -> Iterator[PublicValue]:
        """Yield the exceptions to a private model's secrecy that its manifest makes, beyond the client's steps."""
        predictor = self.predictor
        for name, labels in predictor.interface.labels.items():
            yield PublicValue(name, "labels", summary(labels))
        if predictor.dtype_is_chosen:
            yield PublicValue("dtype", "precision", str(predictor.dtype))
        if any(ends is not None for ends in ranges):
            yield PublicValue("ranges", "ranges", "as above")

    def warnings(self, rows: int, ranges: Ranges) -> Iterator[str]:
        """Yield what the owner should know of the model's accuracy and of its ranges."""
        yield from self.predictor.caveats
        if self._sample is not None:
            return
        least = min((ends[1].min() for ends in ranges if ends is not None), default=WIDEST)
        if least < WIDEST:
            yield f"ranges were cut, one to ±{least:.3g}, and clients refuse rows beyond them. A sample fits them."
        shares_only_codes = all(feed.coded for feed in self._client_side.feeds)
        if self.predictor.adapts and not shares_only_codes and self._rounds_small_rows(rows):
            yield f"{self.predictor.dtype} does not suit rows of values near 1e-6. If yours are such, give a sample."


def _check_batch_sizes(sizes: Sequence[int]) -> None:
    if not 0 < len(sizes) <= _MOST_BATCH_SIZES or not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ConfigurationError(f"Batch sizes are 1 to {_MOST_BATCH_SIZES} positive whole numbers.")
    if max(sizes) > _MOST_BATCH_ROWS:
        raise ConfigurationError(f"A batch has at most {_MOST_BATCH_ROWS:,} rows. Longer inputs take several batches.")


def plan(
    predictor: Predictor, parties: Sequence[str], private: bool, sample: Any, batch_sizes: Sequence[int] | None
) -> Plan:
    """Return the plan for deploying a predictor to `parties`. Nothing is sent, and the predictor is not changed."""
    if batch_sizes is not None:
        _check_batch_sizes(batch_sizes)
    sample = predictor.sample if sample is None else sample
    predictor = predictor.variant(private=private)
    _check_column_names(predictor)
    planner = _DeployPlanner(_with_sample_columns(predictor, sample), parties, sample)
    if batch_sizes:
        planner.check_batch_size(max(batch_sizes))
    sizes, pads = sorted(set(batch_sizes or planner.batch_sizes())), planner.can_pad()
    if not (pads or batch_sizes or len(sizes) == 1):
        raise ModelError("The model's rows affect each other, so batches cannot be padded. State its batch sizes.")
    probed_rows = max((size for size in sizes if size <= _PROBED_ROWS), default=sizes[0])
    planner.calibrate(probed_rows)
    ranges, ranges_hold = planner.ranges(probed_rows) if private else (planner.predictor.interface.ranges, True)
    weights: dict[str, Weight] = {}
    with recording() as published:  # collects what the graphs tell of private weights
        graphs = {size: check_graph(with_stored_weights(planner.graph(size), weights), parties) for size in sizes}
    exceptions = [*published, *planner.exceptions(ranges)] if private else []
    digests = {size: graph_digest(graph) for size, graph in graphs.items()}
    manifest = ModelManifest(replace(planner.predictor.interface, ranges=ranges), digests, private, pads)
    return Plan(manifest, graphs, weights, ranges_hold, list(planner.warnings(probed_rows, ranges)), exceptions)
