"""How loops are compiled: by Numba, once for each machine, and free of the GIL."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target
from numba.extending import intrinsic as _intrinsic

Loop = Callable[..., Any]


def array(dtype: str, dimensions: int = 1, *, written: bool = False) -> Any:
    """The type of a contiguous array argument."""
    return types.Array(getattr(types, dtype), dimensions, "C", readonly=not written)


def has_feature(name: str) -> bool:
    """Whether loops are compiled for a CPU feature. Numba's cache is keyed by the same list."""
    return f"+{name}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")


def compiled(*arguments: Any) -> Callable[[Loop], Loop]:
    """Compile for these argument types on import, so that no run ever waits for the compiler."""
    decorator: Callable[[Loop], Loop] = numba.njit([arguments], cache=True, nogil=True, error_model="numpy")
    return decorator


def inlined(function: Loop) -> Loop:
    """A helper of compiled loops."""
    helper: Loop = numba.njit(inline="always")(function)
    return helper


def intrinsic(function: Loop) -> Loop:
    """A helper of compiled loops that is written in LLVM's IR."""
    helper: Loop = _intrinsic(function)
    return helper


@intrinsic
def multiply_high(typing_context: Any, a: Any, b: Any) -> Any:
    """The upper 64 bits of a 64 by 64 bit product."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(*(builder.zext(word, wide) for word in arguments))
        return builder.trunc(builder.lshr(product, wide(64)), ir.IntType(64))

    return types.uint64(types.uint64, types.uint64), generate
