"""Shares cannot notice an overflow. A client that knows the model can, by following its rows through it in floats."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from moose_py.dsl.define import CATALOGUE
from moose_py.dsl.movement import MOVEMENTS
from moose_py.ir.graph import EFFECTS, Graph, Node
from moose_runtime import kernels
from moose_runtime.errors import out_of_range
from moose_runtime.storage import to_layout
from moose_runtime.values import Array, Layout


def _evaluate(node: Node, inputs: list[Array], arguments: Mapping[str, Any]) -> Any:
    if node.op == "argument":
        layout = Layout(node.type.dtype.name, node.type.shape)
        return to_layout(arguments[node.attributes["name"]], layout, "The input")
    if node.op == "constant":
        return node.attributes["value"]
    if node.op in ("move", *EFFECTS):
        return inputs[0]
    function = kernels.load()[node.op].run if node.op in MOVEMENTS else CATALOGUE[node.op].reference
    return function(*inputs, **node.attributes)


def check_ranges(graph: Graph, arguments: Mapping[str, Any]) -> None:
    """Raise a RangeError at the first op whose result its dtype cannot hold. The results are thrown away."""
    if any(node.op == "load" for node in graph.nodes):  # the client does not know the whole model
        return
    uses = Counter(operand for node in graph.nodes for operand in node.inputs)
    values: dict[Node, Array] = {}
    for node in graph.nodes:
        dtype = node.type.dtype
        with np.errstate(all="ignore"):
            value = np.asarray(_evaluate(node, [values[each] for each in node.inputs], arguments), dtype.numpy_dtype)
        if dtype.is_fixedpoint and node.op not in ("constant", "move", *MOVEMENTS):
            largest = float(np.max(np.abs(value), initial=0))
            if not largest < 2**dtype.integ:
                error = out_of_range(largest, dtype.integ, dtype.frac)
                error.where = str(node.location)
                raise error
        values[node] = value
        for operand in node.inputs:
            uses[operand] -= 1
            if not uses[operand]:
                del values[operand]
