"""Multiplies two secrets, or a secret and a secret bit."""

from __future__ import annotations

import operator
from collections.abc import Callable

from moose_py.protocols.circuit import Wire
from moose_py.protocols.replicated.shares import Shared, share
from moose_runtime.values import Shape

Bilinear = Callable[[Wire, Wire], Wire]


def multiply(x: Shared, y: Shared, times: Bilinear = operator.mul) -> Shared:
    """Return x * y as additive shares, by five local products and no message (Araki et al., CCS 2016).

    Replicating the result later takes one round and 3k bits.
    """
    (x0, x1, x2), (y0, y1, y2) = x.replicated.parts, y.replicated.parts
    parts = times(x0 + x1, y0 + y1), times(x1, y2) + times(x2, y1), times(x2, y2 + y0) + times(x0, y2)
    return Shared(x.trio, parts)


def _split_bit(flags: Shared, shape: Shape, ring: str) -> tuple[Wire, Wire, Wire]:
    """Return v, s and u in `ring`, where v + s*u is the secret bit. The pair knows v and s = 1 - 2v, the helper u."""
    v, u = (half.unpacked(shape).resized(ring) for half in flags.split())
    return v, v.like(1) - (v << 1), u


def inject(flags: Shared, shape: Shape, ring: str) -> Shared:
    """Turn packed bits into the ring elements 0 and 1. The helper sends k bits, and the pair's parts are additive."""
    trio, (v, s, u) = flags.trio, _split_bit(flags, shape, ring)
    return Shared.of_pair(trio, v) + multiply(Shared.of_pair(trio, s), share(trio, trio.helper, u))


def select(x: Shared, flags: Shared, shape: Shape) -> Shared:
    """Return x where the bit is set, and zero elsewhere. The helper sends 2k bits, and the pair's parts are additive.

    With x = c + a, where the pair knows c and the helper a, the product is v*x + s*(c*u + a*u).
    """
    trio, (v, s, u) = x.trio, _split_bit(flags, shape, x.layout.dtype)
    c, a = x.split()
    return (
        multiply(Shared.of_pair(trio, v), x)
        + multiply(Shared.of_pair(trio, s * c), share(trio, trio.helper, u))
        + multiply(Shared.of_pair(trio, s), share(trio, trio.helper, a * u))
    )
