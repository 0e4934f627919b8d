"""Whether c < r, or c = r, where the pair knows the planes of c and the helper those of r.

A stretch of positions generates a borrow, or passes one on, or neither (Mohassel and Rindal, CCS 2018). Several
stretches merge in one step: a product of secrets c + a is linear in the products of the helper's terms a, which the
helper can share beforehand (Patra, Schneider, Suresh and Yalame, USENIX Security 2021).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from operator import mul

from moose_py.protocols.circuit import Wire
from moose_py.protocols.replicated.shares import Shared, Trio, share, stacked
from moose_runtime.values import Layout

Factor = tuple[Wire, Wire]  # the pair's term of a secret, and the helper's
Scaled = Callable[[tuple[Wire, ...]], Shared]  # a secret times any of the helper's terms; only the pair has parts

_MERGING_BITS = {2: 8, 3: 19, 4: 40}  # to merge so many stretches: the pair's exchange, and the helper's products


class _Products:
    """Local products of any number of secrets, for one bit from the helper for each product of its terms."""

    def __init__(self, trio: Trio) -> None:
        self._trio = trio
        self._shared: dict[tuple[Wire, ...], Shared] = {}

    def _keep(self, terms: tuple[Wire, ...], x: Shared) -> None:
        seconds, firsts, _ = x.parts
        self._shared[terms] = Shared(self._trio, (firsts.circuit.zeros(x.layout), firsts, seconds))

    def of_helper(self, terms: tuple[Wire, ...]) -> Shared:
        if terms not in self._shared:
            self._keep(terms, share(self._trio, self._trio.helper, reduce(mul, terms)))
        return self._shared[terms]

    def factor(self, x: Shared) -> Factor:
        """Of a replicated secret, whose helper's term is shared already."""
        c, a = x.split()
        self._keep((a,), x)
        return c, a

    def times(self, factor: Factor, x: Scaled | None = None) -> Scaled:
        (c, a), x = factor, x or self.of_helper

        def scaled(terms: tuple[Wire, ...]) -> Shared:
            is_alone = x == self.of_helper and not terms
            return (Shared.of_pair(self._trio, c) if is_alone else x(terms).map(c.__mul__)) + x((*terms, a))

        return scaled

    def of_all(self, factors: Sequence[Factor]) -> Shared:
        x = self.times(factors[0])
        for factor in factors[1:]:
            x = self.times(factor, x)
        return x(())

    def borrow(self, generates: Sequence[Scaled], passes: Sequence[Factor]) -> Shared:
        """Out of stretches from the lowest up. What the lowest passes is not given."""

        def merged(own: Scaled, passed: Scaled) -> Scaled:
            return lambda terms: own(terms) + passed(terms)

        x = generates[0]
        for own, factor in zip(generates[1:], passes, strict=True):
            x = merged(own, self.times(factor, x))
        return x(())


def _runs(count: int, size: int) -> list[list[slice]]:
    """Rows in runs of `size`, then a shorter one. Each slice takes one position from every run."""
    whole = count - count % size
    full, rest = [slice(j, whole, size) for j in range(size)], [slice(j, j + 1) for j in range(whole, count)]
    return [each for each in (full if whole else [], rest) if each]


def _leaves(trio: Trio, c: Wire, r: Wire, size: int) -> tuple[Shared, Shared]:
    """For each stretch of `size` positions, whether it generates and whether it passes. The pair sends nothing."""
    products = _Products(trio)

    def generated(not_c: Wire, r: Wire) -> Scaled:
        return lambda terms: products.of_helper((*terms, r)).map(not_c.__mul__)

    runs = [[(~c[rows], r[rows]) for rows in run] for run in _runs(c.shape[0], size)]
    generates = [products.borrow([generated(*each) for each in run], run[1:]) for run in runs]
    return stacked(*generates), stacked(*map(products.of_all, runs))


def _all_in_runs(x: Shared, radix: int) -> Shared:
    """The product of each run of replicated rows."""
    products = _Products(x.trio)
    runs = [[x[rows] for rows in run] for run in _runs(x.layout.shape[0], radix)]
    return stacked(*(products.of_all([*map(products.factor, run)]) if len(run) > 1 else run[0] for run in runs))


def _borrows_of_runs(generates: Shared, passes: Shared, radix: int) -> Shared:
    """Row i of `passes` is of stretch i + 1. The top stretch of a run enters no product, so it stays loose."""
    products = _Products(generates.trio)

    def of_run(run: list[slice]) -> Shared:
        lower = [products.times(products.factor(generates[rows].replicated)) for rows in run[:-1]]
        upper = [products.factor(passes[rows.start - 1 : rows.stop - 1 : rows.step]) for rows in run[1:]]
        return products.borrow([*lower, lambda _: generates[run[-1]]], upper)

    return stacked(*map(of_run, _runs(generates.layout.shape[0], radix)))


def _sizes(planes: Wire) -> tuple[int, int]:
    """The positions in a leaf, and the stretches that merge at once. More of either saves rounds and costs bytes."""
    width, words = planes.shape

    def cost(sizes: tuple[int, int]) -> int:
        leaf, radix = sizes
        count = -(-width // leaf)
        bits = ((1 << leaf) - 1) * width // leaf + _MERGING_BITS[radix] * (count - 1) // (radix - 1)
        rounds = next(depth for depth in range(width + 1) if radix**depth >= count)
        return 8 * words * bits + rounds * planes.circuit.bytes_per_round

    return min(product((3, 4, 5), _MERGING_BITS), key=cost)


def no_borrow(trio: Trio, planes: Wire) -> Shared:
    return Shared.of_pair(trio, planes.circuit.zeros(Layout("bits", (1, planes.shape[1]))))


def borrow(trio: Trio, c: Wire, r: Wire) -> Shared:
    """One row: whether c < r, for w planes of each. About 4.7w bits in log2(w / 3) rounds, or more bits in fewer."""
    if not c.shape[0]:
        return no_borrow(trio, c)
    leaf, radix = _sizes(c)
    generates, passes = _leaves(trio, c, r, leaf)
    passes = passes[1:].replicated  # nothing enters the lowest stretch
    while generates.layout.shape[0] > radix:
        generates = _borrows_of_runs(generates, passes, radix)
        passes = _all_in_runs(passes[radix - 1 :], radix).replicated
    return _borrows_of_runs(generates, passes, radix)


def equality(trio: Trio, c: Wire, r: Wire) -> Shared:
    """One row: whether c = r. About 4w bits, in as many rounds."""
    leaf, radix = _sizes(c)
    same = _leaves(trio, c, r, leaf)[1]
    while same.layout.shape[0] > 1:
        same = _all_in_runs(same.replicated, radix)
    return same
