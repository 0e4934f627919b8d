"""This module spreads a large product over several cores."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import repeat

import numpy as np

from moose_runtime.values import Array


def allowed_threads() -> int:
    """Return how many threads NumPy's BLAS takes, so that one setting divides a machine among its workers."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = (os.environ.get(name, "") for name in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"))
    return min(cores, next((int(each) for each in asked if each.isdecimal() and int(each)), cores))


COUNT = allowed_threads()
_LEAST_WORK = 1 << 23  # multiplications for each thread, about a millisecond of them


def in_bands(multiply: Callable[[Array, Array, Array], object], x: Array, y: Array, work: int) -> Array:
    """Return a batch of products, which `multiply(x, y, out)` fills for each thread's own matrices or rows.

    `work` is the cost of all of it, in multiplications of words.
    """
    x, y, out = np.ascontiguousarray(x), np.ascontiguousarray(y), np.empty((*x.shape[:2], y.shape[2]), x.dtype)
    axis = 0 if len(x) > 1 else 1  # a batch is cut into its matrices, and a single matrix into bands of rows
    count = min(COUNT, work // _LEAST_WORK, x.shape[axis])
    if count < 2:
        multiply(x, y, out)
        return out
    cut = partial(np.array_split, indices_or_sections=count, axis=axis)
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(multiply, cut(x), repeat(y) if axis else cut(y), cut(out)))
    return out
