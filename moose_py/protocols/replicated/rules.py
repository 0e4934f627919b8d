"""Primitives on a Replicated placement, where at least one operand is secret. The others are public wires."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from moose_py.dsl.movement import MOVEMENTS
from moose_py.fixedpoint.primitives import SUMS
from moose_py.protocols.circuit import Wire
from moose_py.protocols.clear import Site, masked, summation, take
from moose_py.protocols.replicated import (
    binary,
    digits,
    matrices,
    packed_bits,
    products,
    retrieval,
    storing,
    truncation,
)
from moose_py.protocols.replicated.packed_bits import PackedBits
from moose_py.protocols.replicated.shares import Shared, Trio, rearranged

Value = Wire | Shared | PackedBits
Lowering = Callable[..., Any]


def lower(site: Site, *inputs: Value) -> Value:
    # Sharing a loose part costs its size, so do it before the op makes it larger, as `concatenate` does.
    operands = [
        x.replicated if not isinstance(x, Wire) and each.type.size < site.node.type.size else x
        for x, each in zip(inputs, site.node.inputs, strict=True)
    ]
    return (_rearrange if site.node.op in (*MOVEMENTS, *SUMS) else _RULES[site.node.op])(site, *operands)


def _shared(site: Site, x: Wire | Shared) -> Shared:
    return x if isinstance(x, Shared) else Shared.of_pair(Trio(*site.node.placement.hosts), x)


def _rearrange(site: Site, *inputs: Any) -> Value:
    op, attributes, shape = site.node.op, site.node.attributes, site.node.type.shape
    if op in SUMS:
        op, attributes = summation(site)
    if not site.dtype.is_boolean:
        return rearranged(op, [_shared(site, x) for x in inputs], shape, **attributes)
    tail = next(x.tail for x in inputs if isinstance(x, PackedBits))
    own = tail if attributes.get("axis") in range(len(shape) - len(tail)) else None
    operands = [
        x
        if isinstance(x, PackedBits)
        else PackedBits(_shared(site, packed_bits.pack(x, own or x.shape)), own or x.shape)
        for x in inputs
    ]
    return packed_bits.rearrange(op, operands, shape, attributes)


def _on_words(ring_rule: Callable[[Site, Any, Any], Shared]) -> Lowering:
    """The rule for ring elements serves booleans too, once both operands are packed alike."""

    def rule(site: Site, *inputs: Any) -> Value:
        if not site.dtype.is_boolean:
            return ring_rule(site, *inputs)
        tail = packed_bits.common_tail(site.node.type.shape, inputs)
        words = [
            packed_bits.repack(x, tail) if isinstance(x, PackedBits) else packed_bits.pack(x, tail) for x in inputs
        ]
        return PackedBits(ring_rule(site, *words), tail)

    return rule


def _sum(combine: Callable[[Shared, Shared], Shared]) -> Lowering:
    return _on_words(lambda site, x, y: combine(_shared(site, x), _shared(site, y)))


def _multiply(site: Site, x: Any, y: Any) -> Shared:
    if isinstance(x, Wire):
        return Shared.map(y, lambda part: x * part)
    return Shared.map(x, lambda part: part * y) if isinstance(y, Wire) else products.multiply(x, y)


def _matmul(site: Site, x: Any, y: Any) -> Shared:
    if isinstance(x, Wire):
        return Shared.map(y, lambda part: x @ part)
    return matrices.by_public(x, y) if isinstance(y, Wire) else matrices.multiply(x, y)


def _shift(site: Site, x: Shared) -> Shared:
    source, left = site.node.inputs[0].type.dtype, site.node.attributes["left"]
    return truncation.shift(x, source, left, site.dtype.bits, site.rounding)


def _mask(site: Site, x: Wire | Shared, keep: Wire | PackedBits) -> Shared:
    if isinstance(keep, Wire):
        return _shared(site, x).map(lambda part: masked(part, keep))
    if isinstance(x, Shared):
        return products.select(x, keep.words, keep.tail)
    factor = products.inject(keep.words, keep.tail, x.dtype)
    return (factor if factor.layout == site.layout else factor.replicated).map(lambda part: part * x)


def _assume(site: Site, x: Wire | Shared, matters: Value) -> Shared:
    """Even a public `x` becomes a share, or the checks in the clear would see the elements that do not matter."""
    return _shared(site, x).map(lambda part: part.broadcast_to(site.layout.shape))


def _test(protocol: Callable[[Shared, int], Shared]) -> Lowering:
    return lambda site, x: PackedBits.of_row(protocol(x, site.node.attributes["width"]), x.layout.shape)


def _bits(site: Site, x: Shared) -> PackedBits:
    return PackedBits(binary.bits(x, site.node.attributes["width"]), x.layout.shape)


def _inject(site: Site, x: PackedBits) -> Shared:
    return products.inject(x.words, x.tail, site.layout.dtype)


def _lookup(site: Site, table: Wire | Shared, index: Wire | Shared) -> Shared:
    if isinstance(index, Wire):
        return _shared(site, table).map(lambda part: take(site, part, index))
    return retrieval.lookup(_shared(site, table), index, site.node.attributes["signed"])


def _polynomial(site: Site, table: Wire, index: Wire | Shared, *factors: Wire | Shared) -> Shared:
    terms = zip((_shared(site, x) for x in factors), site.node.attributes["powers"], strict=True)
    return retrieval.polynomial(table, _shared(site, index), list(terms))


def _digit(site: Site, x: Shared) -> Shared:
    low, high = site.node.attributes["low"], site.node.attributes["high"]
    return digits.digit(x, low, high, site.layout.dtype, exact=site.target.rounding == "exact")


def _require(site: Site, x: Value, condition: Value) -> Value:
    """A secret condition cannot be checked."""
    if not isinstance(condition, Wire) or not isinstance(x, Shared):
        return x
    return x.map(lambda part: site.circuit.apply("fixed.require", [part, condition], x.layout, **site.node.attributes))


def _save(site: Site, x: Any) -> Any:
    if site.dtype.is_boolean:  # masks are whole words
        tail = x.tail if isinstance(x, PackedBits) else site.layout.shape
        words = x.words if isinstance(x, PackedBits) else _shared(site, packed_bits.pack(x, tail))
        fresh = PackedBits(storing.rerandomised(words), tail).unpacked
    else:
        fresh = storing.rerandomised(_shared(site, x))
    storing.save(fresh, site.node.attributes["key"], site.dtype.name)
    return x


def _load(site: Site) -> Value:
    trio = Trio(*site.node.placement.hosts)
    x = storing.load(site.circuit, trio, site.node.attributes["key"], site.dtype.name, site.layout)
    return PackedBits.of(x) if site.dtype.is_boolean else x


_RULES: dict[str, Lowering] = {
    "assume": _assume,
    "ring_add": _sum(operator.add),
    "ring_sub": _sum(operator.sub),
    "ring_mul": _on_words(_multiply),
    "ring_matmul": _matmul,
    "lookup": _lookup,
    "polynomial": _polynomial,
    "digit": _digit,
    "shift": _shift,
    "inject": _inject,
    "sign_bit": _test(binary.sign_bit),
    "is_zero": _test(binary.is_zero),
    "bits": _bits,
    "mask": _mask,
    "require": _require,
    "save_shares": _save,
    "load_shares": _load,
}
