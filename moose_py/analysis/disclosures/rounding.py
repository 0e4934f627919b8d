"""Finds a result that is rounded at random to a coarse step, and then revealed.

Stochastic rounding is unbiased, so the mean of many such results gives back the digits that were rounded away. Every
product is rounded so in its last bit. That matters where the step is coarse enough to look like a way to hide digits.
"""

from __future__ import annotations

from moose_py.compiler.legalize import Legalizer
from moose_py.compiler.pipeline import Compilation, simplify
from moose_py.ir.graph import Node
from moose_py.ir.ops import Trait

_COARSE_FRACTION_BITS = 10  # or fewer, which is a step of about 0.001

# Besides movements, the primitives after which a random last digit is still there to be averaged.
_LINEAR = {"move", "shift", "ring_add", "ring_sub", "ring_mul", "mask", "assume", "require"}


def _is_coarse(node: Node) -> bool:
    """Return whether a value is a secret with few fraction bits."""
    dtype = node.type.dtype
    return node.placement.is_secret and dtype.is_fixedpoint and dtype.frac <= _COARSE_FRACTION_BITS


def _rounds_at_random(node: Node) -> bool:
    return node.op == "shift" and node.attributes["left"] < 0 and node.attributes["rounding"] == "target"


def randomly_rounded(program: Compilation) -> dict[Node, int]:
    """Return the reveals of values that were rounded at random to a coarse step, each with that step's fraction bits.

    The compiler decides how an op rounds, so this looks at the primitives that it makes.
    """
    logical = program.logical.nodes
    if program.target.rounding == "exact" or not any(map(_is_coarse, logical)):
        return {}
    legal = Legalizer(program.target)(simplify(program.logical))
    fraction_bits: dict[Node, int] = {}  # of each secret that carries such a rounding
    reveals = {}
    for node in legal.graph.nodes:
        inherited = [fraction_bits[each] for each in node.inputs if each in fraction_bits]
        if not node.placement.is_secret:
            if inherited:
                reveals[logical[legal.origins[node]]] = min(inherited)
        elif _rounds_at_random(node) and _is_coarse(node) and _is_coarse(logical[legal.origins[node]]):
            fraction_bits[node] = node.type.dtype.frac
        elif inherited and (node.has(Trait.MOVEMENT) or node.op in _LINEAR):
            fraction_bits[node] = min(inherited)
    return reveals
