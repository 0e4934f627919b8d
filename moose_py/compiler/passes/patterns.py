"""A rewrite rule is data: a pattern, written as a Python expression, and a function that builds the replacement.

    RewriteRule("x / sqrt(y)", lambda x, y: x * rsqrt(y))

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
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

from moose_py.dsl.tensor import Tensor
from moose_py.ir.graph import Node
from moose_py.ir.ops import Trait

Bindings = dict[str, Any]  # nodes, numbers and attributes, by their names in a pattern
Replacement = Callable[..., Tensor | None]
# Takes a node or a value and the names bound so far. Returns those with its own, for each way in which it matches.
_Matcher = Callable[[Any, Bindings], list[Bindings]]

_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "power"}


def _variable(name: str) -> _Matcher:
    """Return a matcher that binds a name, or if that is bound already, requires the same value."""

    def match(value: Any, bound: Bindings) -> list[Bindings]:
        if name in bound:
            return [bound] if bound[name] == value else []
        return [bound if name == "_" else {**bound, name: value}]

    return match


def _literal(wanted: Any) -> _Matcher:
    return lambda value, bound: [bound] if value == wanted else []


def _number(match_value: _Matcher) -> _Matcher:
    """Return a matcher for a constant with one element, whose value `match_value` must accept."""

    def match(node: Node, bound: Bindings) -> list[Bindings]:
        is_number = node.op == "constant" and node.attributes["value"].size == 1
        return match_value(node.attributes["value"].item(), bound) if is_number else []

    return match


def _match_all(matchers: Sequence[_Matcher], values: Sequence[Any], bound: Bindings) -> list[Bindings]:
    """Return each way in which every matcher matches its value, with the names agreeing."""
    found = [bound]
    for matcher, value in zip(matchers, values, strict=True):
        found = [more for each in found for more in matcher(value, each)]
    return found


def _application(op: str, operands: Sequence[ast.expr], keywords: Sequence[ast.keyword] = ()) -> _Matcher:
    """Return a matcher for a node of `op` with these operands and attributes."""
    names = [str(each.arg) for each in keywords]
    matchers = [*map(_node_matcher, operands), *(_value_matcher(each.value) for each in keywords)]

    def match(node: Node, bound: Bindings) -> list[Bindings]:
        if node.op != op:
            return []
        attributes = [node.attributes[name] for name in names]
        found = _match_all(matchers, [*node.inputs, *attributes], bound)
        if node.has(Trait.COMMUTATIVE):
            found += _match_all(matchers, [*reversed(node.inputs), *attributes], bound)
        return found

    return match


def _value_matcher(tree: ast.expr) -> _Matcher:
    """Return the matcher for an attribute or a number in a pattern, which is a name to bind or a literal."""
    return _variable(tree.id) if isinstance(tree, ast.Name) else _literal(ast.literal_eval(tree))


def _node_matcher(tree: ast.expr) -> _Matcher:
    """Return the matcher for a pattern, or for a part of one that matches a node."""
    match tree:
        case ast.Name("inf") | ast.UnaryOp(ast.USub(), ast.Name("inf")):
            return _number(_literal(float(ast.unparse(tree))))
        case ast.Name(name):
            return _variable(name)
        case (ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant())) as value:
            return _number(_value_matcher(value))
        case ast.Call(ast.Name("number"), [value]):
            return _number(_value_matcher(value))
        case ast.Call(ast.Name(op), operands, keywords):
            return _application(op, operands, keywords)
        case ast.UnaryOp(ast.USub(), operand):
            return _application("negative", [operand])
        case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
            return _application(_OPERATORS[type(operator)], [left, right])
        case ast.BinOp(left, ast.BitOr(), right):
            first, second = _node_matcher(left), _node_matcher(right)
            return lambda node, bound: first(node, bound) + second(node, bound)
        case ast.NamedExpr(ast.Name(name), inner):
            both = [_node_matcher(inner), _variable(name)]
            return lambda node, bound: _match_all(both, [node, node], bound)
    raise SyntaxError(f"`{ast.unparse(tree)}` has no meaning in a pattern")


def _may_match(tree: ast.expr, op: str) -> bool:
    """Return False if no node of `op` can match the pattern, judging by its root alone."""
    match tree:
        case ast.BinOp(left, ast.BitOr(), right):
            return _may_match(left, op) or _may_match(right, op)
        case ast.BinOp(_, operator, _):
            return _OPERATORS[type(operator)] == op
        case ast.Call(ast.Name(name)) if name != "number":
            return name == op
        case ast.UnaryOp():  # `-x`, or a negative number
            return op in ("negative", "constant")
    return True


class Pattern:
    """A shape of subgraph, in the notation above."""

    def __init__(self, text: str) -> None:
        tree = ast.parse(f"({text})", mode="eval").body
        self.text, self._match = text, _node_matcher(tree)
        # Whether a node of an op can match at all, so that a rewriter need not offer it others.
        self.may_match: Callable[[str], bool] = cache(partial(_may_match, tree))

    def matches(self, node: Node) -> Iterator[Bindings]:
        """Yield the names that each match binds. Nodes come as tensors."""
        for found in self._match(node, {}):
            yield {name: Tensor(value) if isinstance(value, Node) else value for name, value in found.items()}


class RewriteRule:
    """A pattern, and the function that builds what replaces a match.

    The function takes by name those bindings that it needs, and the matched node as `node`. A name that only some
    alternatives bind needs a default. It runs on the node's placement, and returns a tensor that broadcasts to the
    node's shape, or None to decline the match. A rule for `fixed_point` leaves nodes of other dtypes alone.
    """

    def __init__(self, pattern: str, replacement: Replacement, fixed_point: bool = False) -> None:
        self.pattern, self._replacement, self._fixed_point = Pattern(pattern), replacement, fixed_point
        self._parameters = tuple(inspect.signature(replacement).parameters)

    def __repr__(self) -> str:
        return f"<RewriteRule {self.pattern.text}>"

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


def rule(pattern: str, fixed_point: bool = False) -> Callable[[Replacement], RewriteRule]:
    """Return a decorator that makes a rule of a replacement."""
    return lambda replacement: RewriteRule(pattern, replacement, fixed_point)
