"""`Type` is all that a graph knows of a tensor's value."""

from __future__ import annotations

import math
from typing import NamedTuple

from moose_py.ir.dtypes import DType
from moose_runtime.values import Shape


class Type(NamedTuple):
    """A dtype and a shape, both of which are public and known while tracing."""

    dtype: DType
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"
