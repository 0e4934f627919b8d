"""Replaces every op by its definition, until only primitives and NumPy's own kernels are left."""

from __future__ import annotations

from moose_py.compiler.folding import FOLDING
from moose_py.compiler.rewriter import Rewritten, rewrite
from moose_py.dsl.tensor import Tensor
from moose_py.ir.graph import Node
from moose_py.ir.ops import OPS
from moose_py.ir.placements import ReplicatedPlacement


def _runs_natively(node: Node) -> bool:
    return (
        OPS[node.op].kernel is not None
        and not isinstance(node.placement, ReplicatedPlacement)
        and not any(each.type.dtype.is_fixedpoint for each in (node, *node.inputs))
    )


def _definition(node: Node) -> Tensor | None:
    if (definition := OPS[node.op].definition) is None or _runs_natively(node):
        return None
    result: Tensor = definition(*map(Tensor, node.inputs), **node.attributes)
    return result


def legalize(source: Rewritten) -> Rewritten:
    return rewrite(source, [*FOLDING, _definition])
