"""The immutable values through which a predictor is handed to the parts that run and calibrate it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from moose_py.artifacts.interface import Interface, Ranges
from moose_py.dsl.tensor import Tensor
from moose_py.ir.dtypes import DType
from moose_py.ir.placements import Placement
from moose_py.predictors.batches import Inputs


@dataclass(frozen=True)
class Options:
    """What `variant`, `calibrate` and `padded` have settled about a predictor, beside its public attributes."""

    dtype_is_stated: bool = False  # by the user, so that no other dtype is tried
    calibrated_dtype: DType | None = None  # which a sample has chosen
    ranges: Ranges = ()  # beyond which rows are refused, as far from the sample
    padding: tuple[int, int] | None = None  # the trees, and the nodes of each, that a forest seems to have


@dataclass(frozen=True)
class ModelSnapshot:
    """A predictor as its attributes stand at one moment, which is all that is needed to trace and run it."""

    interface: Interface
    private: bool
    adapts: bool  # whether rows that its dtype does not suit get another
    placement: Placement  # on which it computes
    outputs: Callable[..., Mapping[str, Tensor]]  # emits the model on a tensor for each feed
    batch_rows: Callable[[Inputs], int | None]
    in_dtype: Callable[[DType], ModelSnapshot]  # gives the same model with that dtype stated
