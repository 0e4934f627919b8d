"""A workload is one of the tasks as a computation of moose-py's, in which the client owns every secret."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import moose_py as pm
from benchmarks.harness import client, on_shares
from benchmarks.tasks import task

RINGS = {"FM64": pm.fixed(26, 18), "FM128": pm.fixed(48, 26)}  # by SPU's names for them
NAMES = [
    *("matmul1", "matmul100", "matmul1000", "matmul_chain", "mul_chain", "mul", "less", "relu", "exp", "log"),
    *("sigmoid", "tanh", "reciprocal", "div", "sqrt", "rsqrt", "softmax", "argmax", "sort", "logreg", "mlp1", "mlp128"),
    "trees",
]


class Workload(NamedTuple):
    """A function with its inputs, which NumPy and moose-py can both compute."""

    function: Callable[..., Any]  # of the array module, the secret inputs and the public ones
    secret: list[np.ndarray]
    public: Sequence[np.ndarray] = ()

    def expected(self) -> np.ndarray:
        return np.asarray(self.function(np, *self.secret, *self.public), float)

    def computation(self, dtype: pm.DType) -> pm.Computation:
        def apply(*secret: pm.Tensor) -> pm.Tensor:
            return self.function(pm, *secret, *(pm.constant(each, dtype) for each in self.public))

        return on_shares(apply, dtype, [client] * len(self.secret))


def workload(name: str) -> Workload:
    return Workload(*task(name))
