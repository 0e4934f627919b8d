"""StableHLO modules and JAX functions, as functions of tensors. Only using one imports jaxlib."""

from __future__ import annotations

import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from moose_runtime.errors import ConfigurationError

if TYPE_CHECKING:
    from moose_py.frontends.stablehlo.module import Module


def _need_jax(name: str) -> None:
    if not (find_spec("jax") and find_spec("jaxlib")):
        raise ConfigurationError(f"`{name}` needs jax, from the `stablehlo` extra: pip install 'moose-py[stablehlo]'.")


def from_stablehlo(
    module: str | bytes | os.PathLike[str],
    *,
    dtype: Any = None,
    max_iterations: int | None = None,
    checked: bool = False,
) -> Module:
    """The main function of a module: MLIR text, bytecode, a portable artifact, or the path of a file with one.

    The module's floats take `dtype`, or else that of the arguments. A `while` whose condition depends on the
    arguments is unrolled `max_iterations` times. With `checked`, a call gives its result and a flag, which is false
    if a loop had not ended by then, or if a NaN or a constant beyond the range was used where it has no meaning.
    """
    _need_jax("from_stablehlo")
    from moose_py.frontends.stablehlo.module import Module, Options
    from moose_py.frontends.stablehlo.reading import read

    options = Options.of(dtype, max_iterations, checked)
    return Module(read(module), options)


def from_jax(
    function: Callable[..., Any], *, dtype: Any = None, max_iterations: int | None = None, checked: bool = False
) -> Callable[..., Any]:
    """A JAX function as one of pytrees of tensors. Arrays that it closes over become constants, which are public."""
    _need_jax("from_jax")
    from moose_py.frontends.stablehlo.module import Options
    from moose_py.frontends.stablehlo.pytrees import wrapped

    return wrapped(function, Options.of(dtype, max_iterations, checked))
