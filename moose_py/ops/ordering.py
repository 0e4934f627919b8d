"""Sorting, and what follows from it."""

from __future__ import annotations

from typing import Any

import numpy as np

from moose_py.dsl.define import op
from moose_py.dsl.movement import reshape, to_front
from moose_py.dsl.tensor import Tensor, emit
from moose_py.errors import TraceError
from moose_py.fixedpoint import sorting
from moose_py.ir.dtypes import ANY, REAL, int64
from moose_py.ir.ops import Op, Trait, register_pure
from moose_py.ir.rules import Axes, axes_of, nonempty_reduction, reduction
from moose_py.ir.types import Type
from moose_py.ops.reductions import mean
from moose_py.ops.shapes import moveaxis
from moose_runtime.values import Array

__all__ = ["argsort", "median", "sort", "top_k"]


def _sorted_type(x: Type, *, count: int, descending: bool, keyed: bool = False) -> Type:
    if not isinstance(count, int) or not 0 <= count <= x.shape[0]:
        raise TraceError(f"An axis of length {x.shape[0]} has no first {count!r} elements.")
    return Type(x.dtype, (count, *x.shape[1:]))


def _order_type(x: Type, **options: Any) -> Type:
    return Type(int64, _sorted_type(x, **options).shape)


register_pure(Op("ordered", _sorted_type, sorting.ordered, "numpy.ordered", traits=[Trait.SELECTS]))
register_pure(Op("order", _order_type, sorting.order, "numpy.order", traits=[Trait.RANKS]))


def _sort_along(name: str, x: Tensor, axis: int | None, count: int | None = None, **options: bool) -> Tensor:
    rows = reshape(x, (x.size,)) if axis is None else moveaxis(x, axis, 0)
    return moveaxis(emit(name, rows, count=len(rows) if count is None else count, **options), 0, axis or 0)


@op(accepts=ANY, reference=np.sort)
def sort(x: Tensor, axis: int | None = -1) -> Tensor:
    """In ascending order along an axis, or flattened."""
    return _sort_along("ordered", x, axis, descending=False, keyed=False)


@op(accepts=ANY, reference=lambda x, axis=-1: np.argsort(x, axis, kind="stable"), departure="Always stable.")
def argsort(x: Tensor, axis: int | None = -1) -> Tensor:
    """The positions that would sort `x`."""
    return _sort_along("order", x, axis, descending=False)


def _top_k(x: Array, k: int, axis: int = -1) -> tuple[Array, Array]:
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    positions = np.argsort(-ranks, axis, kind="stable").take(range(k), axis)
    return np.take_along_axis(x, positions, axis), positions


@op(accepts=ANY, reference=_top_k)
def top_k(x: Tensor, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The `k` largest elements, largest first, and their positions. Of equal ones, the earlier comes first."""
    return _sort_along("ordered", x, axis, k, descending=True, keyed=True), _sort_along(
        "order", x, axis, k, descending=True
    )


@op(nonempty_reduction, accepts=REAL, reference=np.median, kernel="numpy.median")
def median(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The middle element, or the mean of the middle two."""
    rows = to_front(x, axes_of(axis, x.ndim))
    lower = _sort_along("ordered", rows, 0, len(rows) // 2 + 1, descending=False, keyed=False)
    middle = lower[-1] if len(rows) % 2 else mean(lower[-2:], 0)
    return reshape(middle, reduction(x.node.type, axis=axis, keepdims=keepdims).shape)
