"""Patterns that keep constants visible, so that products with them can take the precise, cheap path."""

from __future__ import annotations

from moose_py.dsl.boundary import constant
from moose_py.dsl.constants import literal, value_of
from moose_py.dsl.tensor import Tensor
from moose_py.ir.graph import Node
from moose_py.ir.ops import Trait
from moose_runtime import kernels


def moved_constant(node: Node) -> Tensor | None:
    """A constant is public, so every placement has it already."""
    if node.op == "move" and (value := value_of(Tensor(node))) is not None:
        return literal(value, node.type.dtype)
    return None


def encoded_constant(node: Node) -> Tensor | None:
    if node.op != "cast" or not (node.type.dtype.is_fixedpoint and node.inputs[0].type.dtype.is_float):
        return None
    value = value_of(Tensor(node.inputs[0]))
    return None if value is None else constant(value, node.type.dtype)


def rearranged_constant(node: Node) -> Tensor | None:
    if not node.has(Trait.MOVEMENT) or any(each.op != "constant" for each in node.inputs):
        return None
    if node.type.size > sum(each.type.size for each in node.inputs):
        return None
    values = [each.attributes["value"] for each in node.inputs]
    return literal(kernels.load()[node.op].run(*values, **node.attributes), node.type.dtype)


FOLDING = [moved_constant, encoded_constant, rearranged_constant]
