"""Shares cannot notice an overflow. A client that knows the model can, by following its rows through it in floats."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Literal

import numpy as np

from moose_py import ops
from moose_py.artifacts.program import Program, compile_program
from moose_py.client.local import LocalMooseRuntime
from moose_py.compiler.pipeline import simplify
from moose_py.compiler.target import Target
from moose_py.dsl.constants import value_of
from moose_py.dsl.movement import MOVEMENTS
from moose_py.dsl.tensor import Tensor, emit
from moose_py.dsl.tracer import Tracer
from moose_py.fixedpoint import primitives
from moose_py.ir.dtypes import float64
from moose_py.ir.graph import Graph, Node
from moose_py.ir.ops import Op, register
from moose_py.ir.placements import HostPlacement
from moose_runtime.values import Array

HOST = HostPlacement("client")

# Floats that are checked against the dtype's range; floats alone; or floats that are rounded to its steps.
Mode = Literal["checked", "plain", "rounded"]

_REHEARSER = LocalMooseRuntime([HOST])

register(Op("admit", lambda x, *, integ, frac: x, kernel="fixed.admit"))


def _rounds(weight: Node, op: str) -> bool:
    """Whether an op rounds this operand to the dtype, and it is a weight. `*` keeps a constant's own precision."""
    while weight.op in ("move", "cast", *MOVEMENTS):
        weight = weight.inputs[0]
    private = weight.op == "argument" and weight.attributes["name"].startswith("parameter ")
    return private or (weight.op == "constant" and op == "matmul")


def _rounded(x: Tensor, frac: int) -> Tensor:
    return ops.round(x * 2.0**frac) * 2.0**-frac


def _check_weights(node: Node, result: Tensor, operands: list[Tensor]) -> Tensor:
    """Large inputs magnify the rounding of a weight."""
    frac = node.type.dtype.frac
    for side in (1,) if node.op == "div" else (0, 1):
        if _rounds(node.inputs[side], node.op):
            rounded = _rounded(operands[side], frac)
            error = emit(node.op, *operands[:side], rounded, *operands[side + 1 :]) - result
            precise = abs(error) <= max(1e-4, 2.0 ** (10 - frac)) * ops.maximum(abs(result), 1)
            message = f"Weights lose too many digits in {node.type.dtype} for such inputs; use more fraction bits."
            result = primitives.require(result, precise, message, overflow=True)
    return result


def _in_floats(node: Node, operands: list[Tensor], mode: Mode) -> Tensor:
    dtype, attributes = node.type.dtype, dict(node.attributes)
    if node.op == "move":
        return operands[0]
    if dtype.is_fixedpoint and "dtype" in attributes:
        attributes["dtype"] = float64
    if mode == "rounded" and dtype.is_fixedpoint and node.op == "matmul":
        operands = [_rounded(each, dtype.frac) for each in operands]
    result = emit(node.op, *operands, **attributes)
    if not dtype.is_fixedpoint or node.op in ("constant", *MOVEMENTS) or mode == "plain":
        return result
    if mode == "rounded":
        return _rounded(result, dtype.frac)
    result = emit("admit", result, integ=dtype.integ, frac=dtype.frac)
    return _check_weights(node, result, operands) if node.op in ("matmul", "mul", "div") else result


def _check_index(table: Node, index: Tensor) -> Tensor:
    return emit("take", ops.zeros(table.type.shape[:1], float64), index)


def range_check(graph: Graph, mode: Mode = "checked") -> Program | None:
    """A program for `HOST` alone that fails where `graph` would overflow. None if it needs others' stored values.

    Of a deployed private model it has only what comes before the weights, and a check of the indices into those.
    """
    if any(node.op in ("load", "save", "save_shares") for node in graph.nodes):
        return None
    tracer, values, inputs = Tracer(), dict[Node, Tensor](), set[Node]()
    with tracer.active(), HOST:
        for node in simplify(graph).graph.nodes:
            inputs.update([node] if node.op == "argument" or not inputs.isdisjoint(node.inputs) else ())
            with tracer.at(node.location):
                if node.op != "load_shares" and all(each in values for each in node.inputs):
                    values[node] = _in_floats(node, [values[each] for each in node.inputs], mode)
                    continue
                for each in filter(lambda each: each in values and each in inputs, node.inputs):
                    is_index = node.op == "take" and each is node.inputs[1]
                    checked = _check_index(node.inputs[0], values[each]) if is_index else values[each]
                    emit("output", checked, name=f"checked {len(tracer.nodes)}")
    live = Graph.live(tracer.nodes).nodes
    return compile_program(Graph(live, graph.parameters), Target()) if live else None


def evaluated(nodes: Sequence[Node], wanted: Collection[Node]) -> dict[Node, Array]:
    """Return the values of the `wanted` nodes, in floats. `nodes` has all that they depend on, from constants on."""
    found = {node: value for node in wanted if (value := value_of(Tensor(node))) is not None}
    if not (names := {node: str(number) for number, node in enumerate(wanted) if node not in found}):
        return found
    tracer, values = Tracer(), dict[Node, Tensor]()
    with tracer.active(), HOST:
        for node in nodes:
            with tracer.at(node.location):
                values[node] = _in_floats(node, [values[each] for each in node.inputs], "plain")
                if node in names:
                    emit("output", values[node], name=names[node])
    outputs = run_range_check(compile_program(Graph.live(tracer.nodes), Target()), {})
    return found | {node: np.asarray(outputs[name]) for node, name in names.items()}


def admits_only(program: Program, arguments: Collection[str], integ: int) -> bool:
    """Whether a rehearsal does no more than see that some of these arguments are below 2^integ."""
    given = {node for name, node in program.logical.named("argument").items() if name in arguments}
    for node in program.logical.nodes:
        passes_on = (node.op, node.type.dtype) == ("cast", float64) and node.inputs[0].type.dtype.is_float
        if (passes_on or (node.op == "admit" and node.attributes["integ"] >= integ)) and node.inputs[0] in given:
            given.add(node)
        elif node.op not in ("argument", "output"):
            return False
    return True


def run_range_check(program: Program | None, arguments: Mapping[str, Array]) -> dict[str, Array]:
    """The outputs in floats."""
    return _REHEARSER.run(program, **arguments).outputs if program else {}
