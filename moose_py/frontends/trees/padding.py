"""A forest of a stated size, whose shape is among its private weights.

For each leaf, a private row of 1, -1 and 0 counts the branches on its path that a row of data goes against. The row
ends at the leaf whose count is zero.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from moose_py import ops
from moose_py.dsl.tensor import Tensor
from moose_py.errors import ModelError
from moose_py.frontends.trees.forest import MOST_ENTRIES, CodedRows, Forest, Test, Weight
from moose_py.ir.dtypes import uint8, uint16
from moose_runtime.values import Array

MOST_TREES = 1 << 16

Path = tuple[tuple[int, bool], ...]  # each branch on the way, and whether its tests XOR to true


def _paths(forest: Forest) -> list[Path]:
    """Return the path from its root to each leaf."""
    level = [Path()] * sum(map(len, forest.levels[0]))  # the path to each node of the level, which is empty for a root
    found, done = list[Path](), 0  # the paths of the leaves so far, and the number of branches so far
    for branches, leaves in forest.levels:
        found += [level[position] for position in leaves]
        level = [(*level[position], (done + n, side)) for side in (True, False) for n, position in enumerate(branches)]
        done += len(branches)
    return found


@dataclass(frozen=True)
class PaddedForest(Forest):
    """A forest with the same number of tests and leaves in every tree, and no levels that would tell its shape."""

    signs: Array  # by tree, leaf and test
    offsets: Array  # by tree and leaf: the count for a row that fails every test

    @classmethod
    def around(cls, forest: Forest, trees: int, nodes: int, adds: bool) -> PaddedForest:
        """Pad a forest to so many trees of so many nodes.

        Spare trees repeat the first, and score nothing if the forest `adds` its trees. No row reaches a spare leaf.
        """
        paths, leaves = _paths(forest), defaultdict(list)
        for leaf, tree in enumerate(forest.trees):
            leaves[tree].append(leaf)
        tests = {
            tree: sorted({test for leaf in own for branch, _ in paths[leaf] for test in forest.spans[branch]})
            for tree, own in leaves.items()
        }
        if nodes < (most := max(1, *map(len, tests.values()))) or trees < len(leaves):
            raise ModelError(f"The forest needs padding to at least {len(leaves)} trees of {most} nodes.")
        if trees > MOST_TREES or trees * nodes**2 > MOST_ENTRIES:
            raise ModelError(
                f"Padding is limited to {MOST_TREES} trees, and to {MOST_ENTRIES} for the trees times the square of "
                "the nodes."
            )
        dtype = np.uint8 if nodes < 256 else np.uint16  # which holds any count; a sign of -1 wraps around in it
        # A tree of n tests has at most n + 1 leaves. A spare leaf keeps its offset of 1, so its count is never zero.
        signs, offsets = np.zeros((trees, nodes + 1, nodes), np.int16), np.ones((trees, nodes + 1, 1), dtype)
        scores, padded = np.zeros((trees, nodes + 1, forest.leaves.shape[1])), []
        for slot in range(trees):
            tree = slot if slot < len(leaves) else 0
            places = {test: place for place, test in enumerate(tests[tree])}
            padded += [forest.tests[test] for test in places] + [Test(0, 0.0, False, False)] * (nodes - len(places))
            for row, leaf in enumerate(leaves[tree]):
                offsets[slot, row] = [side for _, side in paths[leaf]].count(True)
                scores[slot, row] = forest.leaves[leaf] * (0 if adds and slot != tree else 1)
                for branch, side in paths[leaf]:
                    for later, test in enumerate(reversed(forest.spans[branch])):  # x == t is (x <= t) - (x < t)
                        signs[slot, row, places[test]] = (-1 if side else 1) * (-1) ** later
        owners = np.repeat(range(trees), nodes + 1).tolist()
        rows = scores.reshape(len(owners), -1)
        return cls(padded, [], [], rows, owners, rows != 0, signs.astype(dtype), offsets)

    def reached(self, rows: Tensor | CodedRows, weight: Weight, private: bool) -> Tensor:
        """Return whether each row ends at each leaf, which is where it goes against no branch on the leaf's path."""
        (trees, _, nodes), dtype = self.signs.shape, uint8 if self.signs.dtype == np.uint8 else uint16
        passed = ops.reshape(ops.cast(self.passed(rows, weight, private), dtype), (trees, nodes, -1))
        against = weight(self.signs, dtype) @ passed + weight(self.offsets, dtype)
        return ops.reshape(against, (len(self.leaves), -1)) == 0
