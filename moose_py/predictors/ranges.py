"""Shares cannot notice an overflow. A client that knows the model can, by following its rows through it in floats."""

from __future__ import annotations

import numpy as np

from moose_py import ops
from moose_py.compiler.pipeline import compile_graph, simplify
from moose_py.compiler.program import Program
from moose_py.compiler.target import Target
from moose_py.dsl.constants import literal, value_of
from moose_py.dsl.movement import MOVEMENTS
from moose_py.dsl.tensor import Tensor, emit
from moose_py.dsl.tracer import Tracer
from moose_py.fixedpoint import primitives
from moose_py.ir.dtypes import float64
from moose_py.ir.graph import Graph, Node
from moose_py.ir.ops import Op, register
from moose_py.ir.placements import HostPlacement

HOST = HostPlacement("client")

register(Op("admit", lambda x, *, integ, frac: x, kernel="fixed.admit"))


def _check_weights(node: Node, result: Tensor, operands: list[Tensor]) -> Tensor:
    """A matrix product rounds its weights to the dtype, and large inputs magnify that."""
    frac = node.type.dtype.frac
    for side, operand in enumerate(operands):
        if (weights := value_of(operand)) is not None:
            lost = literal(weights - np.ldexp(np.rint(np.ldexp(weights, frac)), -frac), float64)
            error = lost @ operands[1] if side == 0 else operands[0] @ lost
            precise = abs(error) <= max(1e-4, 2.0 ** (10 - frac)) * ops.maximum(abs(result), 1)
            message = f"Weights lose too many digits in {node.type.dtype} for such inputs; use more fraction bits."
            result = primitives.require(result, precise, message, overflow=True)
    return result


def _in_floats(node: Node, operands: list[Tensor]) -> Tensor:
    dtype, attributes = node.type.dtype, dict(node.attributes)
    if node.op == "move":
        return operands[0]
    if dtype.is_fixedpoint and "dtype" in attributes:
        attributes["dtype"] = float64
    result = emit(node.op, *operands, **attributes)
    if not dtype.is_fixedpoint or node.op in ("constant", *MOVEMENTS):
        return result
    result = emit("admit", result, integ=dtype.integ, frac=dtype.frac)
    return _check_weights(node, result, operands) if node.op == "matmul" else result


def rehearsal(graph: Graph) -> Program | None:
    """A program for `HOST` alone that fails where `graph` would overflow. None if it needs others' stored values."""
    if any(node.op in ("load", "save") for node in graph.nodes):
        return None
    tracer, values = Tracer(), dict[Node, Tensor]()
    with tracer.active(), HOST:
        for node in simplify(graph).graph.nodes:
            with tracer.at(node.location):
                values[node] = _in_floats(node, [values[each] for each in node.inputs])
    return compile_graph(Graph.live(tracer.nodes), Target())
