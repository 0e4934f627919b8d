"""Primitives on values in the clear, with a check of every range that the primitive claims."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from moose_py.compiler.outsiders import most_trusted
from moose_py.compiler.passes.rewriter import blaming
from moose_py.compiler.target import Target
from moose_py.dsl.movement import MOVEMENTS
from moose_py.fixedpoint.arithmetic import bits_for, size_of
from moose_py.fixedpoint.primitives import SUMS
from moose_py.ir.dtypes import DType
from moose_py.ir.graph import Node
from moose_py.ir.ops import OPS
from moose_py.ir.types import Type
from moose_py.protocols.circuit import Circuit, Wire
from moose_py.protocols.replicated.digits import field
from moose_py.protocols.replicated.retrieval import columns
from moose_py.protocols.replicated.truncation import Rounding
from moose_runtime import kernels
from moose_runtime.values import UINT128, Layout


@dataclass(frozen=True)
class Site:
    """A node that is being lowered."""

    circuit: Circuit
    target: Target
    node: Node
    user_node: Node
    parties: frozenset[str]  # of all Replicated placements

    @property
    def dtype(self) -> DType:
        return self.node.type.dtype

    @property
    def layout(self) -> Layout:
        return Layout(self.dtype.physical, self.node.type.shape)

    @property
    def host(self) -> str:
        """The host that acts for the placement, where one must."""
        return most_trusted(self.node.placement.hosts, self.parties)

    @property
    def rounding(self) -> Rounding:
        asked: Rounding = self.node.attributes["rounding"]
        return (
            asked if asked in ("nearest", "floor") else "nearest" if self.target.rounding == "exact" else "stochastic"
        )

    def checked(self, x: Wire, estimate: Wire | None = None, **options: Any) -> Wire:
        """`x`, once it is seen to lie within the node's dtype. An error names the dtype that the user wrote."""
        if not self.dtype.is_fixedpoint or (x.is_zero and estimate is None):
            return x
        dtypes = [each.type.dtype for each in (self.user_node, *self.user_node.inputs, self.node)]
        nominal = next((each.integ, each.frac) for each in dtypes if each.is_fixedpoint)
        options = {"integ": self.dtype.integ, "frac": self.dtype.frac, "nominal": nominal} | options
        return self.circuit.apply("fixed.check", [x] if estimate is None else [x, estimate], x.layout, **options)


def leeway(dtype: DType) -> int:
    """An approximation may overshoot the range of `dtype` by the fraction 2^-leeway."""
    return max(dtype.frac - 6, 2)


Lowering = Callable[..., Wire]
_RULES: dict[str, Lowering] = {}


def _rule(*names: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        _RULES.update(dict.fromkeys(names, lowering))
        return lowering

    return register


def lower(site: Site, *inputs: Wire) -> Wire:
    op = site.node.op
    with blaming(site.circuit.origin):
        return (_rearrange if op in MOVEMENTS else _RULES.get(op, _native))(site, *inputs)


def _outer(dtype: DType) -> str:
    """The dtype that users and NumPy's kernels see. Inside the circuit, integers are unsigned ring elements."""
    return dtype.name if dtype.is_integer else dtype.physical


@_rule("argument", "load")
def _enter(site: Site) -> Wire:
    address = {key: value for key, value in site.node.attributes.items() if key not in ("dtype", "shape")}
    layout = Layout(_outer(site.dtype), site.layout.shape)
    return site.circuit.wire(site.node.op, [], layout, frozenset([site.host]), **address).viewed(site.layout.dtype)


@_rule("output", "save")
def _leave(site: Site, x: Wire) -> Wire:
    x = x.viewed(_outer(site.dtype))
    effect = site.circuit.wire(site.node.op, [x], x.layout, frozenset([site.host]), **site.node.attributes)
    site.circuit.effects.append(effect)
    return effect


def _encoded(site: Site, x: Wire) -> Wire:
    dtype = site.dtype
    return x.linear("fixed.encode", site.layout, integ=dtype.integ, frac=dtype.frac, dtype=dtype.physical)


@_rule("constant")
def _constant(site: Site) -> Wire:
    value = site.node.attributes["value"]
    if site.dtype.is_fixedpoint:
        return _encoded(site, site.circuit.constant(value, "float64"))
    return site.circuit.constant(value, _outer(site.dtype)).viewed(site.layout.dtype)


def _rearrange(site: Site, *inputs: Wire) -> Wire:
    return site.circuit.rearrange(site.node.op, inputs, site.layout.shape, **site.node.attributes)


def _native(site: Site, *inputs: Wire) -> Wire:
    kernel, layout = str(OPS[site.node.op].kernel), Layout(_outer(site.dtype), site.layout.shape)
    operands = [x.viewed(_outer(each.type.dtype)) for x, each in zip(inputs, site.node.inputs, strict=True)]
    attributes = site.node.options | {"dtype": layout.dtype}
    if kernels.load()[kernel].exact:
        result = site.circuit.apply(kernel, operands, layout, **attributes)
    else:  # CPUs may round differently, and mirrored values that disagree would corrupt shares
        result = site.circuit.wire(kernel, operands, layout, frozenset([site.host]), **attributes)
        result = result.sent(site.host, *site.node.placement.hosts)
    return result.viewed(site.layout.dtype)


@_rule("convert")
def _convert(site: Site, x: Wire) -> Wire:
    source, layout = site.node.inputs[0].type.dtype, Layout(_outer(site.dtype), x.shape)
    if site.dtype.is_fixedpoint:
        return _encoded(site, x)
    x = _decoded(x, source.frac) if source.is_fixedpoint else x.viewed(_outer(source))
    if x.layout != layout:
        x = x.linear("fixed.to_integer" if site.dtype.is_integer else "numpy.astype", layout, dtype=layout.dtype)
    return x.viewed(site.layout.dtype)


def _decoded(x: Wire, frac: int = 0) -> Wire:
    return x.linear("fixed.decode", Layout("float64", x.shape), frac=frac)


def _checked_exactly(site: Site, result: Wire, terms: int, kernel: str, *inputs: Wire, **options: Any) -> Wire:
    """A sum of `terms` products, with the same in floats beside it if it could go right round the ring."""
    size = sum(size_of(each.type.dtype) for each in site.node.inputs) + bits_for(terms)
    if not site.dtype.is_fixedpoint or size < site.dtype.bits - 1:
        return site.checked(result)
    layout, floats = Layout("float64", result.shape), [_decoded(each) for each in inputs]
    return site.checked(result, site.circuit.apply(kernel, floats, layout, dtype="float64", **options))


@_rule("ring_add")
def _add(site: Site, x: Wire, y: Wire) -> Wire:
    return site.checked(x + y)


@_rule("ring_sub")
def _subtract(site: Site, x: Wire, y: Wire) -> Wire:
    return site.checked(x - y)


@_rule("ring_mul")
def _multiply(site: Site, x: Wire, y: Wire) -> Wire:
    return _checked_exactly(site, x * y, 1, "numpy.multiply", x, y)


@_rule("ring_matmul")
def _matmul(site: Site, x: Wire, y: Wire) -> Wire:
    return _checked_exactly(site, x @ y, x.shape[-1], "numpy.matmul", x, y)


def summation(site: Site) -> tuple[str, dict[str, Any]]:
    """The kernel of a primitive among SUMS, and its attributes."""
    attributes = {key: value for key, value in site.node.attributes.items() if key != "dtype"}
    return "bits.parity" if site.dtype.is_boolean else site.node.op.replace("_", ".", 1), attributes


@_rule(*SUMS)
def _sum(site: Site, x: Wire) -> Wire:
    kernel, attributes = summation(site)
    result = site.circuit.rearrange(kernel, [x], site.layout.shape, **attributes)
    return _checked_exactly(site, result, math.prod(x.shape), kernel.replace("ring", "numpy"), x, **attributes)


@_rule("ring_constant")
def _ring_constant(site: Site) -> Wire:
    elements = site.node.attributes["words"].view(UINT128)[..., 0]
    return site.circuit.constant(elements, "uint128").resized(site.layout.dtype)


@_rule("lookup")
def take(site: Site, table: Wire, index: Wire) -> Wire:
    return site.circuit.apply("lookup.take", [table, index], site.layout, **site.node.attributes)


@_rule("polynomial")
def _polynomial(site: Site, table: Wire, index: Wire, *factors: Wire) -> Wire:
    """With the same in floats beside it, in case it goes right round the ring."""
    circuit, shape, (rows, count) = site.circuit, index.shape, table.shape
    index = field(index, 0, bits_for(rows), "uint16")
    row = circuit.apply("lookup.take", [table, index], Layout(table.dtype, (*shape, count)), signed=False)
    total, *terms = columns(row, shape)
    floats, estimate = Layout("float64", shape), _decoded(total)
    for term, factor, power in zip(terms, factors, site.node.attributes["powers"], strict=True):
        rough = _decoded(term)
        for _ in range(power):
            term, rough = (
                term * factor,
                circuit.apply("numpy.multiply", [rough, _decoded(factor)], floats, dtype="float64"),
            )
        total, estimate = total + term, circuit.apply("numpy.add", [estimate, rough], floats, dtype="float64")
    return site.checked(total, estimate)


@_rule("digit")
def _digit(site: Site, x: Wire) -> Wire:
    return field(x, site.node.attributes["low"], site.node.attributes["high"], site.layout.dtype)


def _truncated(site: Site, x: Wire, source: Type, bits: int) -> Wire:
    signed, k = source.dtype.is_signed, x.bits
    if site.rounding == "floor":
        return x.shifted_right(bits, signed)
    if site.rounding == "nearest" or x.hosts != frozenset([site.host]):  # several hosts must agree
        return x.shifted_right(bits, signed) + (x << (k - bits) >> (k - 1))
    dither = site.circuit.random([site.host], x.layout) >> (k - bits)
    return x.shifted_right(bits, signed) + ((x << (k - bits) >> (k - bits)) + dither >> bits)


@_rule("shift")
def _shift(site: Site, x: Wire) -> Wire:
    source, left, dtype = site.node.inputs[0].type, site.node.attributes["left"], site.dtype
    if left < 0:
        x = _truncated(site, x, source, -left)
    if size_of(source.dtype) + left > size_of(dtype):
        # Rounding up may reach the end of the range, by a fraction of it that is one step.
        slack = leeway(dtype) if site.node.attributes["approximate"] else size_of(dtype) if left < 0 else None
        x = site.checked(x, frac=dtype.frac - max(left, 0), signed=source.dtype.is_signed, leeway=slack)
    return x.resized(dtype.physical, source.dtype.is_signed) << max(left, 0)


@_rule("inject")
def _inject(site: Site, flags: Wire) -> Wire:
    return flags.resized(site.layout.dtype)


def _top(site: Site, x: Wire) -> Wire:
    """The lowest `width` bits, moved to the top."""
    return x << (x.bits - int(site.node.attributes["width"]))


@_rule("is_zero")
def _is_zero(site: Site, x: Wire) -> Wire:
    return _top(site, x).apply("ring.is_zero", site.layout)


@_rule("sign_bit")
def _sign_bit(site: Site, x: Wire) -> Wire:
    return (_top(site, x) >> (x.bits - 1)).resized("uint8").viewed("bool")


@_rule("bits")
def _bits(site: Site, x: Wire) -> Wire:
    return x.planes(site.node.attributes["width"]).unpacked(x.shape)


def masked(x: Wire, keep: Wire) -> Wire:
    layout = Layout(x.dtype, np.broadcast_shapes(x.shape, keep.shape))
    if x.is_zero or keep.is_zero:
        return x.circuit.zeros(layout)
    return x.circuit.apply("where", [keep, x, x.like(0)], layout)


@_rule("mask", "assume")
def _mask(site: Site, x: Wire, keep: Wire) -> Wire:
    return masked(x, keep)


@_rule("require")
def _require(site: Site, x: Wire, condition: Wire) -> Wire:
    return site.circuit.apply("fixed.require", [x, condition], x.layout, **site.node.attributes)
