"""Wraps a JAX function as a function of pytrees of tensors."""

from __future__ import annotations

import io
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import jax
import numpy as np

from moose_py.dsl.tensor import Tensor
from moose_py.dsl.tracer import current_tracer
from moose_py.errors import TraceError
from moose_py.frontends.stablehlo.lowering import lowered
from moose_py.frontends.stablehlo.module import Module, Options
from moose_py.frontends.stablehlo.reading import read
from moose_py.ir.dtypes import REAL
from moose_runtime.errors import MooseError


def wrapped(function: Callable[..., Any], options: Options) -> Callable[..., Any]:
    """Return a function that has JAX lower `function` for the tensors of each call, and runs the module."""
    if not callable(function):
        raise TraceError(f"`from_jax` takes a function, not {type(function).__name__}.")
    name = getattr(function, "__name__", type(function).__name__)

    def call(*arguments: Any, **named: Any) -> Any:
        leaves, tree = jax.tree.flatten((arguments, named))
        if any(isinstance(each, jax.core.Tracer) for each in leaves):  # inside jax.grad, jax.vmap or the like
            if options.checked:
                raise TraceError("Give checked=True to the outermost `from_jax`, since JAX itself has no such flag.")
            return function(*arguments, **named)
        current_tracer()
        if any(isinstance(each, np.ndarray | jax.Array) and each.ndim for each in leaves):
            raise TraceError(
                f"An array is not a tensor. Pass it to the computation; or, to make it public, let `{name}` close "
                "over it or use `pm.constant`."
            )
        tensors = [each for each in leaves if isinstance(each, Tensor)]

        def flat(*arrays: Any) -> Any:
            traced = iter(arrays)
            by_position, by_name = tree.unflatten([next(traced) if isinstance(x, Tensor) else x for x in leaves])
            return function(*by_position, **by_name)

        real = jax.dtypes.canonicalize_dtype(np.float64)
        shapes = [jax.ShapeDtypeStruct(x.shape, real if x.dtype.kind in REAL else x.dtype.numpy_dtype) for x in tensors]
        wide = any(x.dtype.is_integer and x.dtype.bits == 64 for x in tensors)  # or JAX would drop their upper halves
        try:  # softmax's own rule has a gradient in terms of its result, which is cheaper and stays in range
            with jax.enable_x64(True) if wide else nullcontext(), jax.softmax_custom_jvp(True):
                module = lowered(flat, *shapes)
        except MooseError:
            raise
        except Exception as error:
            raise TraceError(f"JAX cannot trace `{name}`: {type(error).__name__}: {error}") from error
        bytecode = io.BytesIO()
        module.compiler_ir("stablehlo").operation.write_bytecode(bytecode)
        return Module(read(bytecode.getvalue(), name), options).run(tensors, module.out_tree.unflatten)

    call.__name__, call.__doc__ = name, function.__doc__
    return call
