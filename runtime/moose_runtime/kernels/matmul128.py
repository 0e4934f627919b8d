"""Batches of matrix products modulo 2^128.

A large product is computed over the integers by the Chinese remainder theorem: one exact float64 BLAS
product for each of 13 primes.
"""

from __future__ import annotations

import math

import numpy as np
from numba import float64, int64, uint64

from moose_runtime.kernels import wide
from moose_runtime.kernels.jit import array, compiled
from moose_runtime.kernels.wide import add_words, multiply_words
from moose_runtime.values import UINT128, Array

# Residues lie within about ±2^20, so a sum of 2^12 products is exact in float64. The true result is then
# below 2^268, and the product of the primes above 2^272.
_PRIMES = [(1 << 21) - gap for gap in (9, 19, 21, 55, 61, 69, 105, 111, 121, 129, 139, 159, 165)]
_MODULUS = math.prod(_PRIMES)
_DEPTH = 1 << 12
_LIMB = 26  # five limbs, each times a residue, also sum exactly
_BLAS_FROM = 200  # in every dimension; below it, converting costs more than BLAS saves

_WORDS = array("uint64", 3)


@compiled(_WORDS, _WORDS, array("uint64", 3, written=True))
def _directly(x: Array, y_transposed: Array, out: Array) -> None:
    for batch in range(x.shape[0]):
        for i in range(x.shape[1]):
            for j in range(y_transposed.shape[1]):
                a, b = x[batch, i], y_transposed[batch, j]
                low = high = uint64(0)
                for k in range(a.size // 2):
                    term_low, term_high = multiply_words(a[2 * k], a[2 * k + 1], b[2 * k], b[2 * k + 1])
                    low, high = add_words(low, high, term_low, term_high)
                out[batch, i, 2 * j], out[batch, i, 2 * j + 1] = low, high


@compiled(array("uint64"), array("float64"), float64, array("float64", written=True))
def _reduce(x: Array, weights: Array, prime: float, out: Array) -> None:
    mask, inverse = uint64((1 << _LIMB) - 1), 1 / prime
    w0, w1, w2, w3, w4 = weights[0], weights[1], weights[2], weights[3], weights[4]
    for i in range(out.size):
        low, high = x[2 * i], x[2 * i + 1]
        total = (
            w0 * np.int32(low & mask)
            + w1 * np.int32(low >> uint64(_LIMB) & mask)
            + w2 * np.int32((low >> uint64(2 * _LIMB) | high << uint64(64 - 2 * _LIMB)) & mask)
            + w3 * np.int32(high >> uint64(3 * _LIMB - 64) & mask)
            + w4 * np.int32(high >> uint64(4 * _LIMB - 64))
        )
        out[i] = total - prime * np.rint(total * inverse)


@compiled(array("float64"), float64, uint64, uint64, array("uint64", written=True), array("float64", written=True))
def _gather(sums: Array, prime: float, low: int, high: int, out: Array, quotient: Array) -> None:
    inverse = 1 / prime
    for i in range(sums.size):
        digit = sums[i] - prime * np.rint(sums[i] * inverse) + prime  # positive, so it needs no sign extension
        quotient[i] += digit * inverse
        term_low, term_high = multiply_words(uint64(int64(digit)), uint64(0), low, high)
        out[2 * i], out[2 * i + 1] = add_words(out[2 * i], out[2 * i + 1], term_low, term_high)


def _residues(x: Array, prime: int, factor: int) -> Array:
    weights = np.array([(factor << _LIMB * limb) % prime for limb in range(5)], np.float64)
    out = np.empty(x.shape)
    _reduce(wide.words(x), weights, prime, out.reshape(-1))
    return out


def _element(value: int) -> Array:
    return np.frombuffer((value % (1 << 128)).to_bytes(16, "little"), UINT128).reshape(())


def _by_remainders(x: Array, y: Array) -> Array:
    x, y = np.ascontiguousarray(x), np.ascontiguousarray(y)
    out = np.zeros((*x.shape[:2], y.shape[2]), UINT128)
    quotient = np.zeros(out.shape)
    for prime in _PRIMES:
        others = _MODULUS // prime
        sums = _residues(x, prime, pow(others, -1, prime)) @ _residues(y, prime, 1)
        _gather(sums.reshape(-1), prime, *wide.words(_element(others)), wide.words(out), quotient.reshape(-1))
    wraps = wide.from_halves(np.rint(quotient).astype(np.uint64), np.zeros(out.shape, np.uint64))
    product: Array = wide.subtract(out, wide.multiply(wraps, _element(_MODULUS)))
    return product


def multiply(x: Array, y: Array) -> Array:
    """(batch, rows, inner) by (batch, inner, columns)."""
    (batch, rows, inner), columns = x.shape, y.shape[2]
    out = np.zeros((batch, rows, columns), UINT128)
    if min(rows, inner, columns) >= _BLAS_FROM:
        for start in range(0, inner, _DEPTH):
            out = wide.add(out, _by_remainders(x[:, :, start : start + _DEPTH], y[:, start : start + _DEPTH]))
    else:
        left = wide.words(x).reshape(batch, rows, 2 * inner)
        right = wide.words(y.transpose(0, 2, 1)).reshape(batch, columns, 2 * inner)
        _directly(left, right, wide.words(out).reshape(batch, rows, 2 * columns))
    return out
