"""A forest of decision trees, evaluated whole: every test at once, then one AND for each branch, level by level."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from moose_py import ops
from moose_py.dsl.constants import literal
from moose_py.dsl.movement import broadcast_to, concatenate, gather
from moose_py.dsl.tensor import Tensor, emit
from moose_py.errors import ModelError
from moose_py.fixedpoint.arithmetic import zeros
from moose_py.ir.dtypes import DType, bool_, fixed, int64
from moose_runtime.values import Array

CODE_DTYPE = fixed(32, 0)  # of a float32's code; a float64's is int64

MOST_ENTRIES = 1 << 28  # of a table that describes a forest

Weight = Callable[[Array, DType], Tensor]

# The bounds whose tests `x < bound` XOR to a mode's test, as whether each lies just above the value; and if negated.
_MODES = {
    "LEQ": ((True,), False),
    "LT": ((False,), False),
    "GTE": ((False,), True),
    "GT": ((True,), True),
    "EQ": ((False, True), False),
    "NEQ": ((False, True), True),
    "MEMBER": ((False, True), False),
}


class Branch(NamedTuple):
    feature: int
    mode: str
    values: Sequence[float]  # the threshold, or the members
    if_true: Hashable
    if_false: Hashable
    missing_is_true: bool


Leaf = dict[int, float]  # by target


class MovedTests(NamedTuple):
    """Tests on a forest's features, as tests on other columns: whether the sum of the chosen codes is below a bound."""

    chosen: Array  # for each test and each column
    bounds: Array
    missing: Array  # whether NaN passes
    exact: Array  # whether it could be moved; if not, nothing is chosen and the test fails


class Codes(NamedTuple):
    """Rows from `order_codes`: of the forest's features, or of columns to which `moved` takes its tests."""

    tensor: Tensor
    moved: Callable[[Array, Array, Array, Array], MovedTests] | None = None
    features: Tensor | None = None  # in fixed point, for the tests that cannot be moved


def code_of(x: Array) -> Array:
    bits = x.view(f"i{x.itemsize}").astype(np.int64)
    return np.where(bits < 0, -(bits & np.iinfo(f"i{x.itemsize}").max), bits)


def float_of(codes: Array, dtype: np.dtype[Any]) -> Array:
    return np.asarray(np.copysign(np.abs(codes).astype(f"i{dtype.itemsize}").view(dtype), codes), dtype)


def order_codes(x: Array) -> Array:
    """Integers in the order of the floats, each column twice: with NaN below everything, and with it above."""
    x = np.atleast_2d(x if x.dtype == np.float64 else x.astype(np.float32))
    codes, end = code_of(x), code_of(np.array(np.inf, x.dtype)) + 2
    both = np.hstack([np.where(np.isnan(x), side * end, codes) for side in (-1, 1)])
    return both if x.dtype == np.float64 else both.astype(np.float64)


def _bounds(values: Array, above: Array, rows: Tensor | Codes) -> Array:
    """The least of the rows' values that is at least each value, or above it."""
    if isinstance(rows, Codes):
        with np.errstate(over="ignore"):
            return np.asarray(code_of(values.astype("f8" if rows.tensor.dtype == int64 else "f4")) + above)
    if rows.dtype.is_float:
        rounded = values.astype(rows.dtype.name)
        return np.where(above, np.nextafter(rounded, np.inf), rounded)
    scaled, end = np.ldexp(values, rows.dtype.frac), np.nextafter(2.0**rows.dtype.integ, 0)
    steps = np.where(above, np.maximum(np.floor(scaled) + 1, np.nextafter(np.floor(scaled), np.inf)), np.ceil(scaled))
    return np.clip(np.ldexp(steps, -rows.dtype.frac), -end, end)


def check_features(features: Array, count: int) -> None:
    if features.max() >= count or features.min() < 0:
        raise ModelError(f"The model takes {features.max() + 1} features, and the input has {count}.")


def _compared(rows: Tensor | Codes, tests: Sequence[Array], weight: Weight, private: bool, used: Any = True) -> Tensor:
    """For each test and each row. Of private tests, those that are not `used` fail."""
    features, values, above, missing = tests
    x = rows.tensor if isinstance(rows, Codes) else rows
    if x.dtype.is_float:
        x = concatenate([ops.where(x == x, x, side * np.inf) for side in (-1, 1)], 1)
    count = x.shape[1] // (1 if x.dtype.is_fixedpoint and not isinstance(rows, Codes) else 2)
    check_features(features, count)
    columns, bounds = features + (x.shape[1] - count) * ~missing, np.where(used, _bounds(values, above, rows), 0)
    if private and not x.dtype.is_float:
        picked = weight(np.equal.outer(np.where(used, columns, -1), np.arange(x.shape[1])), x.dtype) @ x.T
    else:
        picked = gather(x.T, 0, columns)
    return picked < weight(bounds[:, None], x.dtype)


@dataclass(frozen=True)
class Forest:
    tests: list[tuple[int, float, bool, bool]]  # a feature, a value, whether just above it, and whether NaN passes
    spans: list[range]  # the tests of each branch
    levels: list[tuple[list[int], list[int]]]  # which of a level's nodes are branches, and which are leaves
    leaves: Array  # a row of scores for each
    trees: list[int]  # of the leaves
    scored: Array  # for each leaf and target, whether the leaf states a score, be it zero

    @classmethod
    def of(cls, nodes: Mapping[Any, Branch | Leaf], roots: Sequence[Hashable], targets: int) -> Forest:
        forest, leaves = cls([], [], [], np.empty(0), [], np.empty(0)), list[Leaf]()
        level = list(enumerate(roots))
        while level:
            if len(leaves) + len(forest.spans) > 16 * len(nodes):
                raise ModelError("The trees have a cycle, or share too many of their nodes.")
            kinds: tuple[list[int], list[int]] = ([], [])
            passed, failed = [], []
            for position, (tree, key) in enumerate(level):
                kinds[not isinstance(node := nodes[key], Branch)].append(position)
                if isinstance(node, Branch):
                    children = forest._add(node)
                    passed.append((tree, children[0]))
                    failed.append((tree, children[1]))
                else:
                    leaves.append(node)
                    forest.trees.append(tree)
            forest.levels.append(kinds)
            level = passed + failed
        if len(leaves) * targets > MOST_ENTRIES:
            raise ModelError(f"A forest is limited to {MOST_ENTRIES:,} for its leaves times its {targets} targets.")
        scores, scored = np.zeros((len(leaves), targets)), np.zeros((len(leaves), targets), bool)
        for number, leaf in enumerate(leaves):
            if not all(0 <= target < targets for target in leaf):
                raise ModelError(f"A leaf scores a target or a class that is not among the model's {targets}.")
            scores[number, list(leaf)], scored[number, list(leaf)] = list(leaf.values()), True
        return cls(forest.tests, forest.spans, forest.levels, scores, forest.trees, scored)

    def _add(self, branch: Branch) -> tuple[Hashable, Hashable]:
        """Returns the child for which the branch's tests XOR to true, and the other."""
        sides, negated = _MODES[branch.mode]
        missing = (branch.missing_is_true or branch.mode == "NEQ") != negated
        bounds = [(value, above) for value in dict.fromkeys(branch.values) for above in sides]
        self.spans.append(range(len(self.tests), len(self.tests) + len(bounds)))
        self.tests.extend((branch.feature, *bound, missing and n == len(bounds)) for n, bound in enumerate(bounds, 1))
        return (branch.if_false, branch.if_true) if negated else (branch.if_true, branch.if_false)

    def passed(self, rows: Tensor | Codes, weight: Weight, private: bool) -> Tensor:
        """For each test and each row."""
        tests = list(map(np.array, zip(*self.tests, strict=True)))
        if not (isinstance(rows, Codes) and rows.moved):
            return _compared(rows, tests, weight, private)
        chosen, bounds, missing, exact = rows.moved(*tests)
        x, halves = rows.tensor, np.hstack([chosen & missing[:, None], chosen & ~missing[:, None]])
        passed = weight(halves, x.dtype) @ x.T < weight(bounds[:, None], x.dtype)
        return passed if rows.features is None else passed ^ _compared(rows.features, tests, weight, True, ~exact)

    def _decisions(self, passed: Tensor) -> Tensor:
        if len(self.tests) == len(self.spans):
            return passed
        # The XOR of each span is the parity of a difference of running sums, which cost no message.
        totals = ops.cumsum(ops.cast(concatenate([zeros((1, passed.shape[1]), bool_), passed]), "uint8"), 0)
        ends = [gather(totals, 0, [getattr(span, end) for span in self.spans]) for end in ("stop", "start")]
        return (ends[0] - ends[1]) * 128 != 0

    def reached(self, rows: Tensor | Codes, weight: Weight, private: bool) -> Tensor:
        """For each leaf and each row, whether the row ends there."""
        count = len(rows.tensor if isinstance(rows, Codes) else rows)
        decisions = self._decisions(self.passed(rows, weight, private)) if self.tests else None
        level, ends, done = broadcast_to(literal(True, bool_), (sum(map(len, self.levels[0])), count)), [], 0
        for branches, leaves in self.levels:
            ends += [gather(level, 0, leaves)] if leaves else []
            if branches and decisions is not None:
                parents = gather(level, 0, branches)
                passed = parents & decisions[done : done + len(branches)]
                level, done = concatenate([passed, parents ^ passed]), done + len(branches)
        return concatenate(ends)

    def scores(self, reached: Tensor, values: Tensor, aggregate: str = "SUM") -> Tensor:
        """A row of scores for each row. `values` has one for each leaf."""
        if aggregate == "SUM":
            return emit("route", reached, values)
        each = ops.where(reached[:, :, None], values[:, None], 0)
        by_tree = ops.scatter(zeros((max(self.trees) + 1, *each.shape[1:]), each.dtype), self.trees, each, mode="add")
        return {"MIN": ops.min, "MAX": ops.max}[aggregate](by_tree, 0)
