"""Calibrating a model: choosing its dtype, and the ranges of the rows that it accepts, from a sample."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from moose_py.analysis import calibration, coarse
from moose_py.analysis.calibration import SPLITS, PrecisionCheck, first_suitable
from moose_py.artifacts.interface import Ranges, as_arguments
from moose_py.frontends.onnx.client import ClientSide
from moose_py.ir.dtypes import DType
from moose_py.predictors.batches import Inputs
from moose_py.predictors.running import ModelSnapshot, Runner


def ranges_around(client: ClientSide, sample: Inputs) -> Ranges:
    """Return, for each feed of floats, a range with room beyond the sample's values."""
    return [
        None if feed.coded or x.dtype.kind != "f" else coarse.with_headroom(calibration.extremes(x))
        for feed, x in zip(client.feeds, client.prepare(sample), strict=True)
    ]


def choose_dtype(
    model: ModelSnapshot, runner: Runner, sample: Inputs, wide: DType | None, holds: Callable[[DType], bool]
) -> DType:
    """Return a 64-bit dtype that `holds` and gives the sample the results of the dtype `wide`, or else that one.

    `holds` is the caller's own test of a dtype. If `wide` is None, it is the first of `SPLITS`, which are 128-bit
    dtypes, that suits the sample.
    """
    rows = calibration.evenly_spread_rows(sample)

    def try_dtype(dtype: DType) -> tuple[DType, bool]:
        candidate = model.in_dtype(dtype)
        feeds = candidate.interface.feeds(rows)
        check = PrecisionCheck(runner.trace(candidate, feeds), dtype, rounded=True)
        return dtype, check.keeps_labels(as_arguments(feeds)) and holds(dtype)

    def outputs_in(dtype: DType) -> dict[str, Any]:
        candidate = model.in_dtype(dtype)
        return runner.run(candidate, rows, partial(runner.prepare, candidate)).outputs

    return calibration.narrowest_dtype(outputs_in, wide or first_suitable(SPLITS, try_dtype), holds)
