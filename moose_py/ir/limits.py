"""These are the limits on a computation's size. Each is checked before the memory for it is asked for."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from moose_py.errors import TraceError
from moose_runtime.errors import MooseError
from moose_runtime.values import Shape

MOST_ELEMENTS = 1 << 40  # of a tensor, whose shape alone costs nothing until it runs
MOST_AXES = 32  # that NumPy can broadcast
MOST_PUBLIC_ELEMENTS = 1 << 28  # of an array in the graph itself; in float64 that is all that protobuf can hold
MOST_NODES = 1 << 20

NO_MEMORY = "There is not enough memory to compile this computation. Use fewer ops, or smaller constants."


def check_shape(op: str, shape: Shape) -> None:
    """Refuse the shape of an op's result if it is past a limit. An empty axis counts as one element, as in NumPy."""
    if len(shape) > MOST_AXES:
        raise TraceError(f"`{op}` would make a tensor with {len(shape)} axes, and a tensor has at most {MOST_AXES}.")
    if math.prod(size for size in shape if size != 0) > MOST_ELEMENTS:
        raise TraceError(f"`{op}` would make the shape {shape}, and a tensor has at most 2^40 elements.")


def check_public(what: str, count: int) -> None:
    """Refuse an array of `count` elements that is about to be made for the graph, if it is too large."""
    if count > MOST_PUBLIC_ELEMENTS:
        raise TraceError(
            f"{what} would have {count:,} elements, and an array in the graph has at most 2^28. Work on smaller parts."
        )


def check_nodes(what: str, count: int) -> None:
    """Refuse to go on if `what` would make a graph of `count` nodes, and that is too many."""
    if count > MOST_NODES:
        raise TraceError(
            f"{what} would take more than {MOST_NODES:,} ops, which is the most in one graph. "
            "Work on whole tensors, or spread the work over several runs."
        )


@contextmanager
def within_memory() -> Iterator[None]:
    """Turn a `MemoryError` into a `MooseError`. A computation within these limits can still exhaust the memory."""
    try:
        yield
    except MemoryError:
        raise MooseError(NO_MEMORY) from None
