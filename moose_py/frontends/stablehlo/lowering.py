"""Has JAX lower a function to the StableHLO that suits fixed point."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.interpreters import mlir
from jaxlib.mlir.dialects import chlo

# JAX has no rules of its own for this name, so it lowers to plain StableHLO and not to a backend's custom calls.
PLATFORM = "moose"

# From 0.12 on, JAX spells these primitives out with tricks on the bits of a float. They stay whole ops of CHLO here.
_KEPT_WHOLE = ("bessel_i1e", "digamma", "erf_inv", "erfc", "lgamma")

# These have no op in CHLO, and JAX spells them out with the same tricks.
_FORMULAS: dict[str, Callable[..., Any]] = {
    "acospi": lambda x: lax.acos(x) / math.pi,
    "asinpi": lambda x: lax.asin(x) / math.pi,
    "atan2pi": lambda y, x: lax.atan2(y, x) / math.pi,
    "atanpi": lambda x: lax.atan(x) / math.pi,
    "exp2m1": lambda x: lax.expm1(x * math.log(2)),
    "log2p1": lambda x: lax.log1p(x) / math.log(2),
    "sinpi": lambda x: lax.sin((x - 2 * lax.round(x / 2)) * math.pi),
    "tanpi": lambda x: lax.tan((x - lax.round(x)) * math.pi),
}


def _rule(name: str) -> Callable[..., Any]:
    """Return a lowering rule. It drops the primitive's one parameter, which asks for an accuracy."""
    if name in _KEPT_WHOLE:
        return lambda context, x, accuracy=None: [getattr(chlo, name)(x)]
    spelled_out = mlir.lower_fun(_FORMULAS[name], multiple_results=False)
    return lambda context, *operands, accuracy=None: spelled_out(context, *operands)


_RULES = tuple(
    (getattr(lax, f"{name}_p"), _rule(name)) for name in (*_KEPT_WHOLE, *_FORMULAS) if hasattr(lax, f"{name}_p")
)


def lowered(function: Callable[..., Any], *shapes: Any) -> Any:
    # Registered rules would hold for the whole process, and JAX takes none for a platform that it cannot run on.
    """Return JAX's lowering of a function for arguments of those shapes."""
    parameters = mlir.LoweringParameters(override_lowering_rules=_RULES)
    traced = jax.jit(function, keep_unused=True).trace(*shapes)
    return traced.lower(lowering_platforms=(PLATFORM,), _private_parameters=parameters)
