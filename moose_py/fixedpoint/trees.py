"""Reduces and scans along the first axis, in a number of steps that grows with the logarithm of its length."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from moose_py.dsl.movement import concatenate, gather
from moose_py.dsl.tensor import Tensor
from moose_py.ir.limits import check_public
from moose_runtime.values import Array

Columns = tuple[Tensor, ...]


def fold_columns(columns: Columns, combine: Callable[[Columns, Columns], Columns]) -> Columns:
    """Combine neighbours, the earlier one first, until one row is left."""
    while (count := len(columns[0])) > 1:
        even = count - count % 2
        winners = combine(tuple(x[0:even:2] for x in columns), tuple(x[1:even:2] for x in columns))
        if count > even:
            winners = tuple(concatenate([won, x[even:]]) for won, x in zip(winners, columns, strict=True))
        columns = winners
    return tuple(x[0] for x in columns)


def fold(x: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Reduce the rows of `x` to one by an associative function."""
    return fold_columns((x,), lambda a, b: (combine(a[0], b[0]),))[0]


def sklansky(count: int) -> Iterator[tuple[Array, Array, Array]]:
    """Yield the levels of Sklansky's prefix circuit (1960).

    Each gives the earlier rows, the later rows that absorb them, and where to find every row afterwards among the old
    rows followed by the new ones. Four rows give ([0, 2], [1, 3], [0, 4, 2, 5]) and ([1, 1], [2, 3], [0, 1, 4, 5]).
    """
    check_public("The positions along the axis", count)
    rows = np.arange(count)
    for level in range(max(count - 1, 0).bit_length()):
        later = rows[((rows >> level) & 1) == 1]
        merged = rows.copy()
        merged[later] = count + np.arange(len(later))
        yield (later >> level << level) - 1, later, merged


def scan(x: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Return the tensor whose row i combines rows 0 to i of `x`."""
    for earlier, later, merged in sklansky(len(x)):
        x = gather(concatenate([x, combine(gather(x, 0, earlier), gather(x, 0, later))]), 0, merged)
    return x
