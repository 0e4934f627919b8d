"""Rewrite rules as data: a pattern, written as a Python expression, and a function that builds the replacement.

    Rule("x / sqrt(y)", lambda x, y: x * rsqrt(y))

| In a pattern              | Matches                                                                    |
|---------------------------|----------------------------------------------------------------------------|
| `x`                       | Any node, and the same one wherever the name recurs. `_` binds nothing     |
| `1`, `-inf`, `True`       | A constant with one element, of that value                                 |
| `number(c)`               | Any constant with one element. `c` is bound to its value                   |
| `sum(x, axis=a, ddof=0)`  | That op. An attribute is bound to a name, or must equal a literal          |
| `+ - * / **`, `-x`        | `add`, `sub`, `mul`, `div`, `power` and `negative`                         |
| `(e := exp(x))`           | What the inner pattern matches, under a name                               |
| `p | q`                   | Either, tried in that order                                                |

The operands of a commutative op match in both orders. Patterns are parsed, and never evaluated.
"""

from __future__ import annotations

import ast
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from moose_py.dsl.tensor import Tensor
from moose_py.ir.graph import Node
from moose_py.ir.ops import Trait

Bindings = dict[str, Any]  # nodes, numbers and attributes, by their names in a pattern
Replacement = Callable[..., Tensor | None]

_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "power"}


@dataclass(frozen=True, slots=True)
class _Variable:
    name: str

    def match(self, value: Any, bound: Bindings) -> list[Bindings]:
        if self.name in bound:
            return [bound] if bound[self.name] == value else []
        return [bound if self.name == "_" else {**bound, self.name: value}]


@dataclass(frozen=True, slots=True)
class _Literal:
    value: Any

    def match(self, value: Any, bound: Bindings) -> list[Bindings]:
        return [bound] if value == self.value else []


@dataclass(frozen=True, slots=True)
class _Number:
    value: _Term

    def match(self, node: Node, bound: Bindings) -> list[Bindings]:
        if node.op != "constant" or node.attributes["value"].size != 1:
            return []
        return self.value.match(node.attributes["value"].item(), bound)


@dataclass(frozen=True, slots=True)
class _Application:
    op: str
    operands: tuple[_Term, ...]
    attributes: Mapping[str, _Term]

    def match(self, node: Node, bound: Bindings) -> list[Bindings]:
        if node.op != self.op:
            return []
        found = self._match_in_order(node, node.inputs, bound)
        if node.has(Trait.COMMUTATIVE):
            found += self._match_in_order(node, node.inputs[::-1], bound)
        return found

    def _match_in_order(self, node: Node, inputs: tuple[Node, ...], bound: Bindings) -> list[Bindings]:
        found = [bound]
        for term, operand in zip(self.operands, inputs, strict=True):
            found = [more for each in found for more in term.match(operand, each)]
        for name, term in self.attributes.items():
            found = [more for each in found for more in term.match(node.attributes[name], each)]
        return found


@dataclass(frozen=True, slots=True)
class _Named:
    variable: _Variable
    term: _Term

    def match(self, node: Node, bound: Bindings) -> list[Bindings]:
        return [more for each in self.term.match(node, bound) for more in self.variable.match(node, each)]


@dataclass(frozen=True, slots=True)
class _Alternatives:
    first: _Term
    second: _Term

    def match(self, node: Node, bound: Bindings) -> list[Bindings]:
        return self.first.match(node, bound) + self.second.match(node, bound)


# `match` returns each way in which a term matches, as `bound` with the term's own names added.
_Term = _Variable | _Literal | _Number | _Application | _Named | _Alternatives


def _parse_value(tree: ast.expr) -> _Variable | _Literal:
    """Parse what stands for an attribute or a number."""
    return _Variable(tree.id) if isinstance(tree, ast.Name) else _Literal(ast.literal_eval(tree))


def _parse(tree: ast.expr) -> _Term:
    """Parse what stands for a node."""
    match tree:
        case ast.UnaryOp(ast.USub(), ast.Name("inf")):
            return _Number(_Literal(-math.inf))
        case ast.Name(name):
            return _Number(_Literal(math.inf)) if name == "inf" else _Variable(name)
        case ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant()):
            return _Number(_parse_value(tree))
        case ast.Call(ast.Name("number"), [value]):
            return _Number(_parse_value(value))
        case ast.Call(ast.Name(op), operands, keywords):
            attributes = {str(each.arg): _parse_value(each.value) for each in keywords}
            return _Application(op, tuple(map(_parse, operands)), attributes)
        case ast.UnaryOp(ast.USub(), operand):
            return _Application("negative", (_parse(operand),), {})
        case ast.BinOp(left, ast.BitOr(), right):
            return _Alternatives(_parse(left), _parse(right))
        case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
            return _Application(_OPERATORS[type(operator)], (_parse(left), _parse(right)), {})
        case ast.NamedExpr(ast.Name(name), value):
            return _Named(_Variable(name), _parse(value))
    raise SyntaxError(f"`{ast.unparse(tree)}` has no meaning in a pattern")


def _may_match(term: _Term, op: str) -> bool:
    """Return whether the term can match a node of that op."""
    match term:
        case _Alternatives(first, second):
            return _may_match(first, op) or _may_match(second, op)
        case _Named(_, inner):
            return _may_match(inner, op)
        case _Application(own):
            return own == op
    return True


class Pattern:
    """A shape of subgraph, in the notation above."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._term = _parse(ast.parse(f"({text})", mode="eval").body)

    def may_match(self, op: str) -> bool:
        """Return whether a node of that op can match, so that a rewriter need not offer it others."""
        return _may_match(self._term, op)

    def matches(self, node: Node) -> Iterator[Bindings]:
        """Yield the names that each match binds. Nodes come as tensors."""
        for found in self._term.match(node, {}):
            yield {name: Tensor(value) if isinstance(value, Node) else value for name, value in found.items()}


class Rule:
    """A pattern, and the function that builds what replaces a match.

    The function takes by name those bindings that it needs, and the matched node as `node`. A name that only some
    alternatives bind needs a default. It runs on the node's placement, and returns a tensor that broadcasts to the
    node's shape, or None to decline the match. A rule for `fixed_point` leaves nodes of other dtypes alone.
    """

    def __init__(self, pattern: str, replacement: Replacement, fixed_point: bool = False) -> None:
        self.pattern, self._replacement, self._fixed_point = Pattern(pattern), replacement, fixed_point
        self._parameters = tuple(inspect.signature(replacement).parameters)

    def __repr__(self) -> str:
        return f"<Rule {self.pattern.text}>"

    def __call__(self, node: Node) -> Tensor | None:
        """Return the replacement for the first match that is not declined, if there is one."""
        if self._fixed_point and not node.type.dtype.is_fixedpoint:
            return None
        if self.pattern.text == "_":  # such a rule sees every node, so it skips the matching
            return self._replacement(node)
        for found in self.pattern.matches(node):
            found["node"] = node
            result = self._replacement(**{name: found[name] for name in self._parameters if name in found})
            if result is not None:
                return result
        return None


def rule(pattern: str, fixed_point: bool = False) -> Callable[[Replacement], Rule]:
    """Return a decorator that makes a rule of a replacement."""
    return lambda replacement: Rule(pattern, replacement, fixed_point)
