"""A rule on primitives: a sum of products is truncated once, which is cheaper and more accurate."""

from __future__ import annotations

from moose_py.compiler.passes.patterns import rule
from moose_py.compiler.passes.rewriter import used_once
from moose_py.dsl.tensor import Tensor, emit
from moose_py.fixedpoint.arithmetic import room
from moose_py.ir.dtypes import DType, Kind
from moose_py.ir.graph import Node


def _is_rounded_product(node: Node) -> bool:
    """Return whether a `shift` only truncates a product, within its ring, and nothing else needs the result."""
    source, dtype = node.inputs[0].type.dtype, node.type.dtype
    plain = node.attributes["rounding"] == "target" and not node.attributes["approximate"]
    same = source.kind == dtype.kind == Kind.FIXED and source.bits == dtype.bits
    return used_once(node) and plain and same and node.attributes["left"] == dtype.frac - source.frac < 0


@rule("ring_add(shift(_), shift(_)) | ring_sub(shift(_), shift(_)) | ring_sum(shift(_))")
def one_truncation(node: Node) -> Tensor | None:
    """Add the products before they are truncated, if the ring has room for their exact sum."""
    if not all(map(_is_rounded_product, node.inputs)):
        return None
    dtype, products = node.type.dtype, [each.inputs[0] for each in node.inputs]
    exact = DType(Kind.FIXED, dtype.bits, integ=dtype.integ, frac=products[0].type.dtype.frac)
    same_scale = products[-1].type.dtype.frac == exact.frac
    if not same_scale or room(exact) < 0 or node.type.size > max(each.type.size for each in products):
        return None
    total = emit(node.op, *map(Tensor, products), **{**node.attributes, "dtype": exact})
    return emit("shift", total, **{**node.inputs[0].attributes, "dtype": dtype})


FUSION = [one_truncation]
