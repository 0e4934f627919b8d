"""These running sums stay in vector registers, in the loops that `vectors` writes."""

from __future__ import annotations

from functools import partial
from operator import xor

from moose_runtime.kernels.jit import has_feature
from moose_runtime.kernels.vectors import HALVES, LANES, WORDS, Variable, VectorValue


class RunningSum:
    """A running sum of vectors. If `is_128` is 1, their lanes are the low and high words of 128-bit elements."""

    def __init__(self, initial: VectorValue, is_128: VectorValue) -> None:
        self._code, self._is_128 = initial.code, is_128
        self._words, self._carries = Variable(initial), Variable(initial.code.spread(0))

    def add(self, vector: VectorValue) -> None:
        self._words.add(vector)
        carries = self._carries.get()
        self._carries.set(self._code.where(self._words.get().below(vector), carries + 1, carries))

    def get(self) -> VectorValue:
        """Return the sum, with the carries of each low word added to its high word."""
        is_high = self._code.spread(0) - (self._code.lanes() & self._is_128)
        return self._words.get() + (self._carries.get().shuffled(partial(xor, 1)) & is_high)

    def folded(self) -> VectorValue:
        """Return a vector whose first element is the sum of all the elements."""
        total = self.get()
        for bit in range(1, LANES.bit_length() - 1):
            halves = RunningSum(total, self._is_128)
            halves.add(total.shuffled(partial(xor, 1 << bit)))
            total = halves.get()
        return total + (total.shuffled(partial(xor, 1)) & self._is_128 - 1)


class SumOfProducts:
    """A running sum of lane by lane products.

    Only AVX-512 multiplies 64-bit lanes. But with a = a0 + 2^32 a1 and b alike, ab = a0 b0 + 2^32 (a0 b1 + a1 b0). The
    first term is one widening multiply, and the bracket is one 32-bit multiply of a by b with its halves swapped.
    """

    def __init__(self, initial: VectorValue) -> None:
        self._code, self._straight = initial.code, Variable(initial)
        self._crossed = None if has_feature("avx512dq") else Variable(VectorValue(initial.code, HALVES(None)))

    def add(self, a: VectorValue, b: VectorValue) -> None:
        if self._crossed is None:
            self._straight.add(a * b)
            return
        builder = self._code.builder
        left, right = (builder.bitcast(each, HALVES) for each in self._code.alike(a, b))
        swapped = builder.shuffle_vector(right, right, HALVES([half ^ 1 for half in range(2 * LANES)]))
        self._straight.add((a & 0xFFFFFFFF) * (b & 0xFFFFFFFF))
        self._crossed.add(VectorValue(self._code, builder.mul(left, swapped)))

    def get(self) -> VectorValue:
        if self._crossed is None:
            return self._straight.get()
        crossed = VectorValue(self._code, self._code.builder.bitcast(self._crossed.get().raw, WORDS))
        return self._straight.get() + (crossed + (crossed >> 32) << 32)
