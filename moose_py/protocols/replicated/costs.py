"""A rough time for a graph of primitives on shares, by which to choose between two ways to compute an op."""

from __future__ import annotations

import math

from moose_py.compiler.target import NETWORKS, Target
from moose_py.fixedpoint.arithmetic import bits_for
from moose_py.fixedpoint.primitives import modulus
from moose_py.ir.graph import Graph, Node
from moose_py.protocols.replicated.retrieval import query_bits


def _comparison(width: int) -> tuple[int, int]:
    return max(bits_for(width) - 1, 1), 5 * width


def _each_element(node: Node, secrets: list[bool], target: Target) -> tuple[int, int]:
    """The rounds of a primitive, and the bits for an element of its result."""
    k, attributes = node.type.dtype.bits, node.attributes
    match node.op:
        case "ring_mul" | "ring_matmul" if all(secrets):
            return 1, 3 * k
        case "inject" | "mask" if secrets[-1]:
            return 1, (4 if secrets[0] else 3) * k
        case "sign_bit" | "is_zero":
            return _comparison(attributes["width"])
        case "bits":
            return 1 + bits_for(attributes["width"]), 10
        case "digit" if target.rounding == "exact":
            rounds, bits = _comparison(attributes["low"])
            return 1 + rounds, bits + 3 * k
        case "polynomial":
            powers = dict(zip(node.inputs[2:], attributes["powers"], strict=True))  # the highest of each factor
            return 1, node.inputs[0].type.shape[0] + 3 * k * (1 + sum(powers.values()))
        case "shift" if attributes["left"] < 0 or k > node.inputs[0].type.dtype.bits:
            exact = attributes["left"] < 0 and (attributes["rounding"] != "target" or target.rounding == "exact")
            rounds, bits = _comparison(-attributes["left"]) if exact else (0, -2 * k)
            return 1 + rounds, 3 * k + 3 * k // 2 + bits
        case "lookup" if secrets[1]:
            rows, *rest = node.inputs[0].type.shape
            columns = max(math.prod(rest), 1)
            return 2, query_bits(modulus(rows, attributes["signed"]), columns, k)[0] // columns + 3 * k
    return 0, 0


def _answering(node: Node) -> int:
    """Nanoseconds for one index, at both of the pair. A lookup in several blocks takes a slower loop."""
    rows, *rest = (table := node.inputs[0].type).shape
    words = math.prod(rest) * (3 if table.dtype.bits == 128 else 1)
    return 6 + (3 * rows if node.op == "lookup" and rows > 64 else 0) + rows * (2 * words + 1) // 30


def _operands(node: Node) -> tuple[Node, ...]:
    """Shares do not compute a condition that only a check in the clear needs."""
    return node.inputs[:1] if node.op in ("assume", "require") else node.inputs


def nanoseconds(graph: Graph, target: Target) -> int:
    """With every argument secret. In integers, so that every machine makes the same choice."""
    needed = {graph.nodes[-1]}
    for node in reversed(graph.nodes):
        needed.update(_operands(node) if node in needed else ())
    ready: dict[Node, int] = {}
    bits = work = 0
    for node in filter(needed.__contains__, graph.nodes):
        secrets = [each in ready for each in node.inputs]
        if node.op == "argument" or any(secrets):
            rounds, each_element = _each_element(node, secrets, target)
            ready[node] = max((ready.get(each, 0) for each in _operands(node)), default=0) + rounds
            bits += each_element * node.type.size
            if node.op in ("lookup", "polynomial"):
                work += _answering(node) * node.inputs[1].type.size
    network = NETWORKS[target.network]
    waiting = ready.get(graph.nodes[-1], 0) * network.nanoseconds_per_round
    return waiting + bits * network.nanoseconds_per_byte // 8 + work
