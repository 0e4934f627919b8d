"""The public ops. Importing this package fills the op table, and each op is an attribute of it."""

from moose_py.dsl.define import Function
from moose_py.dsl.tensor import FUNCTIONS
from moose_py.ops import (  # noqa: F401
    arithmetic,
    bitwise,
    contraction,
    custom,
    decryption,
    functions,
    linear,
    logic,
    normalization,
    ordering,
    quantized,
    reductions,
    rounding,
    selection,
    shapes,
    windows,
)


def __getattr__(name: str) -> Function:
    if name not in FUNCTIONS:
        raise AttributeError(f"There is no op {name!r}.")
    return FUNCTIONS[name]
