"""`einsum` is written as transposes, sums and batched matrix products."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from moose_py.dsl.define import CATALOGUE, CatalogueEntry, as_tensors, placed_on
from moose_py.dsl.movement import broadcast_to, grouped, reshape, sliced, to_front
from moose_py.dsl.tensor import Tensor
from moose_py.errors import TraceError
from moose_py.ir.dtypes import NUMERIC
from moose_py.ir.placements import Placement
from moose_py.ops import reductions

__all__ = ["einsum"]

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")

Label = str | int  # a letter, or an axis under the ellipsis, counted from its end


class _Labelled(NamedTuple):
    """A tensor with a label for each axis."""

    tensor: Tensor
    labels: list[Label]

    def arranged(self, *groups: Sequence[Label]) -> Tensor:
        """Return the tensor with one axis for each group of labels, in that order."""
        return grouped(self.tensor, [[self.labels.index(label) for label in group] for group in groups])

    def reduced(self, wanted: Collection[Label]) -> _Labelled:
        """Take diagonals until each label occurs once, and sum over the labels that are not `wanted`."""
        x, labels = self
        for label in dict.fromkeys(labels):
            while len(axes := [axis for axis, each in enumerate(labels) if each == label][:2]) == 2:
                # With two axes of length n merged, the diagonal is every (n + 1)th row.
                x = sliced(to_front(x, axes), 0, slice(None, None, x.shape[axes[0]] + 1))
                labels = [label, *(each for axis, each in enumerate(labels) if axis not in axes)]
        summed = [axis for axis, label in enumerate(labels) if label not in wanted]
        return _Labelled(reductions.sum(x, summed) if summed else x, [label for label in labels if label in wanted])


def _labels(term: str, ellipsis_axes: int) -> list[Label]:
    """Return the labels of one term of the subscripts, where its ellipsis stands for `ellipsis_axes` axes."""
    if (match := _TERM.fullmatch(term)) is None:
        raise TraceError(f"{term!r} is not letters with at most one ellipsis.")
    return [*match[1], *(range(-ellipsis_axes, 0) if match[2] else ()), *match[3]]


def _parse(subscripts: str, tensors: Sequence[Tensor]) -> tuple[list[_Labelled], list[Label], dict[Label, int]]:
    """Return the operands with their labels and broadcast to them, the result's labels, and each label's length."""
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    if len(terms := left.split(",")) != len(tensors):
        raise TraceError(f"{subscripts!r} names {len(terms)} operands, and there are {len(tensors)}.")
    operands = [
        _Labelled(x, _labels(term, x.ndim - len(_labels(term, 0)))) for term, x in zip(terms, tensors, strict=True)
    ]
    sizes: dict[Label, int] = {}
    for term, (x, labels) in zip(terms, operands, strict=True):
        if len(labels) != x.ndim:
            raise TraceError(f"{term!r} does not fit shape {x.shape}.")
        for label, size in zip(labels, x.shape, strict=True):
            if size != 1 and sizes.get(label, 1) not in (1, size):
                raise TraceError(f"In {subscripts!r}, one label has the lengths {sizes[label]} and {size}.")
            sizes[label] = size if size != 1 else sizes.get(label, 1)
    ellipsis_axes = len([label for label in sizes if isinstance(label, int)])
    # Without "->", the result has the ellipsis and then the letters that occur once, in alphabetical order.
    once = "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    result = _labels(right if arrow else f"...{once}", ellipsis_axes)
    if len(set(result)) != len(result) or not set(range(-ellipsis_axes, 0)) <= set(result) <= set(sizes):
        raise TraceError(f"The output of {subscripts!r} does not fit its operands.")
    operands = [_Labelled(broadcast_to(x, [sizes[each] for each in labels]), labels) for x, labels in operands]
    return operands, result, sizes


def einsum(subscripts: str, *operands: Tensor, placement: Placement | None = None) -> Tensor:
    """Return sums of products over labelled axes, in Einstein's notation.

    The operands are contracted from left to right, and each partial result must fit the dtype.

    Args:
        subscripts: The labels of each operand and of the result, as one string such as "ij,jk->ik".
        *operands: Tensors of numbers, of one dtype.
        placement: Where the op runs; by default, the placement of the innermost `with` block.

    Example:
        >>> pm.evaluate(lambda a, b: pm.einsum("ij,j->i", a, b), [[1, 2], [3, 4]], [10, 1])
        array([12, 34])
    """
    with placed_on(placement):
        tensors = as_tensors(operands)
        if not isinstance(subscripts, str) or any(x.dtype.kind not in NUMERIC for x in tensors):
            raise TraceError("`einsum` takes a string, and then tensors of numbers.")
        (a, *others), result, sizes = _parse(subscripts, tensors)
        while others:
            b = others.pop(0)
            later = {*result, *(label for each in others for label in each.labels)}
            a, b = a.reduced({*later, *b.labels}), b.reduced({*later, *a.labels})
            # Sort the labels into the axes of one product: (batch, rows, depth) @ (batch, depth, columns).
            batch = [label for label in a.labels if label in b.labels and label in later]
            depth = [label for label in a.labels if label in b.labels and label not in later]
            rows = [label for label in a.labels if label not in b.labels]
            columns = [label for label in b.labels if label not in a.labels]
            product, labels = a.arranged(batch, rows, depth) @ b.arranged(batch, depth, columns), batch + rows + columns
            a = _Labelled(reshape(product, [sizes[label] for label in labels]), labels)
        return a.reduced(result).arranged(*([label] for label in result))


# `@op` cannot define it, since its number of operands varies.
_DEPARTURE = "Takes subscripts as a string. Works from the left, and each partial result must fit."
CATALOGUE["einsum"] = CatalogueEntry(einsum, NUMERIC, np.einsum, _DEPARTURE)
