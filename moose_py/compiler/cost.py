"""A rough time for a graph of primitives on shares, by which to choose between two ways to compute an op."""

from __future__ import annotations

import math

from moose_py.compiler.protocols.retrieval import query_bits
from moose_py.compiler.target import NETWORKS, Target
from moose_py.fixedpoint.arithmetic import bits_for
from moose_py.fixedpoint.primitives import modulus
from moose_py.ir.graph import Graph, Node


def _comparison(width: int) -> tuple[int, int]:
    return 1 + bits_for(width), 13 * width // 2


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
            return 1 + bits_for(attributes["width"]), 3 + 3 * bits_for(attributes["width"])
        case "shift" if attributes["left"] < 0 or k > node.inputs[0].type.dtype.bits:
            exact = attributes["left"] < 0 and (attributes["rounding"] != "target" or target.rounding == "exact")
            rounds, bits = _comparison(-attributes["left"]) if exact else (0, -2 * k)
            return 1 + rounds, 3 * k + 3 * k // 2 + bits
        case "lookup" if secrets[1]:
            rows, *rest = node.inputs[0].type.shape
            columns = max(math.prod(rest), 1)
            return 2, query_bits(modulus(rows, attributes["signed"]), columns, k)[0] // columns + 3 * k
    return 0, 0


def nanoseconds(graph: Graph, target: Target) -> int:
    """With every argument secret. In integers, so that every machine makes the same choice."""
    ready: dict[Node, int] = {}
    bits = work = 0
    for node in graph.nodes:
        secrets = [each in ready for each in node.inputs]
        if node.op == "argument" or any(secrets):
            rounds, each_element = _each_element(node, secrets, target)
            waits_for = node.inputs[:1] if node.op in ("assume", "require") else node.inputs
            ready[node] = max((ready.get(each, 0) for each in waits_for), default=0) + rounds
            bits += each_element * node.type.size
            if node.op == "lookup":  # two parties each sum half the rows, at under a nanosecond for a value
                work += 3 * node.inputs[0].type.shape[0] * node.type.size // 4
    network = NETWORKS[target.network]
    waiting = ready.get(graph.nodes[-1], 0) * network.nanoseconds_per_round
    return waiting + bits * network.nanoseconds_per_byte // 8 + work
