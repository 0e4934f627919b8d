"""This module prints a graph as text like the following, and parses that back to the same graph.

moose 1
host alice
replicated rep(alice, bob, carole)
%0 = argument(dtype=float64, name='x', shape=(3,)) : float64[3] @alice
%1 = cast(%0, dtype=fixed(14, 23)) : fixed(14, 23)[3] @alice  # ('credit.py', 18, 'x = ...')
"""

from __future__ import annotations

import ast
import re
from typing import Any

import numpy as np

from moose_py.errors import TraceError
from moose_py.ir.dtypes import DType, Type, as_dtype
from moose_py.ir.graph import Graph, Location, Node
from moose_py.ir.limits import MOST_NODES, check_nodes, within_memory
from moose_py.ir.placements import NAME, Placement, make_placement
from moose_py.ir.verifier import verify
from moose_runtime.values import Array

HEADER = "moose 1"

_PLACEMENT = re.compile(rf"(\w+) ({NAME.pattern})(?:\((.*)\))?")
_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
# The group `attributes` runs to the first colon outside a string, so it includes the closing parenthesis.
_NODE = re.compile(
    rf"%(?P<name>\w+) = (?P<op>\w+)\((?P<inputs>(?:%\w+,? ?)*+)(?P<attributes>(?:{_STRING}|[^:'\"]++)*+)"
    rf"(?<=\) ): (?P<dtype>[^\[]+)\[(?P<shape>[\d, ]*)\] @(?P<placement>{NAME.pattern})(?: +# (?P<location>.*))?"
)
# This also matches whole strings, so that it never takes the text inside one for an array.
_ARRAY_VALUES = re.compile(rf"{_STRING}|(?P<head>array\(\w++, *+\([\d, ]*+\), *+)\[(?P<values>[^\[\]()]*+)\]")
_MOST_PARSED_CHARACTERS = 1 << 18  # on one line, since Python's parser takes hundreds of bytes for each


def to_text(graph: Graph, locations: bool = False, most_values: int | None = None) -> str:
    """Return a graph's text. With `most_values`, larger arrays are left out, and the text does not parse back."""
    lines = [HEADER, *map(repr, graph.placements)]
    names = {node: f"%{position}" for position, node in enumerate(graph.nodes)}
    for node, name in names.items():
        words = [names[operand] for operand in node.inputs]
        words += [f"{key}={_attribute_text(value, most_values)}" for key, value in sorted(node.attributes.items())]
        comment = f"  # {tuple(node.location)!r}" if locations else ""
        lines.append(f"{name} = {node.op}({', '.join(words)}) : {node.type} @{node.placement.name}{comment}")
    return "\n".join(lines) + "\n"


def _attribute_text(value: Any, most_values: int | None) -> str:
    """Return an attribute as text. An array with more than `most_values` values shows none of them."""
    if isinstance(value, np.ndarray):
        values = "..." if most_values is not None and value.size > most_values else value.ravel().tolist()
        return f"array({value.dtype.name}, {value.shape}, {values})"
    return repr(value)


@within_memory()
def from_text(text: str) -> Graph:
    """Parse and verify a graph. The text may come from anyone, and none of it is evaluated."""
    if text.count("\n") > 2 * MOST_NODES + 1:  # each node may have a placement of its own
        raise TraceError(f"The text has too many lines for a graph of at most {MOST_NODES:,} ops.")
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines or lines[0][1] != HEADER:
        raise TraceError(f"A graph's text starts with `{HEADER}`.")
    placements: dict[str, Placement] = {}
    nodes: dict[str, Node] = {}
    for number, line in lines[1:]:
        try:
            if match := _PLACEMENT.fullmatch(line):
                placements[match[2]] = make_placement(match[1], match[2], NAME.findall(match[3] or ""))
            elif (match := _NODE.fullmatch(line)) and match["name"] not in nodes:
                nodes[match["name"]] = _parse_node(match, nodes, placements)
            else:
                raise ValueError("it is neither a placement nor a new node")
        except KeyError as name:
            raise TraceError(f"Line {number} uses {name}, which is not defined above it.") from None
        except (ValueError, TypeError, IndexError, SyntaxError, OverflowError, RecursionError) as error:
            raise TraceError(f"Line {number} does not parse: {error}.") from None
    check_nodes("The graph", len(nodes))
    return verify(Graph(tuple(nodes.values())))


def _parse_expression(source: str) -> ast.expr:
    """Return the syntax tree of a Python expression, or raise `ValueError` if it is too long or too deep."""
    if len(source) > _MOST_PARSED_CHARACTERS:
        raise ValueError(f"apart from the values of arrays, it has more than {_MOST_PARSED_CHARACTERS:,} characters")
    try:
        return ast.parse(source, mode="eval").body
    except (MemoryError, RecursionError):  # both are how the parser reports its own limit
        raise ValueError("it is nested too deeply") from None


def _parse_node(match: re.Match[str], nodes: dict[str, Node], placements: dict[str, Placement]) -> Node:
    """Build the node of one line, given the nodes and placements above it by name."""
    arrays: list[str] = []

    def set_aside(found: re.Match[str]) -> str:
        """Put a number in the place of an array's values, which are too many for Python's parser."""
        if not found["head"]:  # a string
            return found[0]
        arrays.append(found["values"])
        return f"{found['head']}{len(arrays) - 1}"

    # The attributes are parsed as the keywords of a call. They end with its closing parenthesis already.
    call = _parse_expression(f"_({_ARRAY_VALUES.sub(set_aside, match['attributes'])}")
    if not isinstance(call, ast.Call) or call.args or not isinstance(call.func, ast.Name):
        raise ValueError("attributes are written name=value")
    return Node(
        match["op"],
        tuple(nodes[name] for name in re.findall(r"%(\w+)", match["inputs"])),
        {str(keyword.arg): _parse_attribute(keyword.value, arrays) for keyword in call.keywords},
        Type(as_dtype(match["dtype"]), tuple(map(int, re.findall(r"\d+", match["shape"])))),
        placements[match["placement"]],
        Location(*ast.literal_eval(_parse_expression(match["location"] or "()"))),
    )


def _parse_array(values: str, dtype: DType) -> Array:
    """Return a vector from its values, which commas separate."""
    words = (found[0] for found in re.finditer(r"[^,\s]+", values))
    element = np.dtype(dtype.numpy_dtype)
    read_boolean = ("False", "True").index  # which gives 0 or 1, and refuses any other word
    read: Any = {"f": float, "b": read_boolean}.get(element.kind, int)
    return np.fromiter(map(read, words), element)


def _parse_attribute(expression: ast.expr, arrays: list[str]) -> Any:
    """Return an attribute's value. `arrays` holds the text of the line's arrays, which go by their number."""
    match expression:
        case ast.Constant(value=None | bool() | int() | float() | str() as value):
            return value
        case ast.Name(id="nan" | "inf" as name):
            return float(name)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_parse_attribute(operand, arrays)
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return tuple(_parse_attribute(item, arrays) for item in items)
        case ast.Call(func=ast.Name(id="array"), args=[dtype, shape, ast.Constant(value=int(number))]):
            return _parse_array(arrays[number], as_dtype(ast.unparse(dtype))).reshape(_parse_attribute(shape, arrays))
    return as_dtype(ast.unparse(expression))


def printable(text: str) -> str:
    """Escape the line breaks, terminal controls and the like, which a name in a model may hold."""
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
