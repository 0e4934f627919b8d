"""Runs ops on quantized types. A tensor of one is its stored integers, and the type says what they stand for."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from moose_py import ops
from moose_py.compiler.passes.folding import known, public
from moose_py.dsl.tensor import Tensor
from moose_py.errors import ModelError
from moose_py.frontends import quantization
from moose_py.frontends.quantization import ScaledIntegers
from moose_py.frontends.stablehlo.interpreter import HANDLERS, OpCall, handles
from moose_py.frontends.stablehlo.linear import contract
from moose_py.frontends.stablehlo.syntax import MlirType, Quantization, Region
from moose_py.frontends.stablehlo.windows import convolve
from moose_py.ir.dtypes import DType, fixed, int64

# These only pass elements on, or leave them to the ops of a region.
_UNCHANGED = """broadcast broadcast_in_dim bitcast_convert call case composite constant copy dynamic_broadcast_in_dim
    dynamic_gather dynamic_reshape dynamic_slice gather get_dimension_size get_tuple_element if map
    optimization_barrier real_dynamic_slice reshape reverse slice transpose tuple while"""
# These give the same on the integers as on what they stand for, if all have one quantization.
_ORDERLY = "clamp compare concatenate dynamic_pad dynamic_update_slice maximum minimum pad select sort"


def _quantization(of: Any) -> Quantization | None:
    return of.quantization if isinstance(of, MlirType) else None


def _scaled_integers(x: Tensor, of: Quantization) -> ScaledIntegers:
    """Return stored integers as the real numbers that they stand for, still in integers."""
    return ScaledIntegers(ops.cast(x, int64) - public(of.zero_point, int64), of.scale, of.highest - of.lowest + 1)


def _real(terms: list[ScaledIntegers], dtype: DType) -> Tensor:
    """Return the sum of the terms as real numbers."""
    if len(terms) == 1 and (integers := known(terms[0].integers)) is not None:
        return public(integers * terms[0].factor, dtype)
    return quantization.dequantize(terms, dtype)


def _quantize(x: Tensor, of: Quantization, storage: DType) -> Tensor:
    """Quantize real numbers. The quotient by the scale gets a range of its own, since it must saturate."""
    if x.dtype.is_fixedpoint:
        # Dividing by the smallest scale adds that many bits. `fixed` needs integ + 2 * frac to be at most 126.
        integ = max(x.dtype.integ + math.frexp(1 / of.scale.min())[1], storage.bits) + 1
        x = ops.cast(x, fixed(integ, min(x.dtype.frac, (126 - integ) // 2)))
    else:
        x = ops.cast(x, "float64") if storage.bits > 16 else x
    steps = ops.round(x / public(of.scale, x.dtype) + public(of.zero_point, x.dtype))
    return ops.cast(ops.clip(steps, of.lowest, of.highest), storage)


def _result(op: OpCall, terms: list[ScaledIntegers]) -> Tensor:
    """Return the sum of the terms in the op's result type, which may be real or quantized."""
    if (to := op.type().quantization) is None:
        return _real(terms, op.dtype())
    odd = to.zero_point % 2  # StableHLO adds the zero point before it rounds, which moves a tie if that is odd
    terms = [*terms, ScaledIntegers(public(odd, int64), to.scale, 1)] if odd.any() else terms
    return quantization.requantize(terms, to.scale, to.zero_point - odd, op.dtype(), (to.lowest, to.highest))


def _product(op: OpCall, x: ScaledIntegers, y: ScaledIntegers) -> ScaledIntegers | None:
    """Return a product that is summed exactly in integers, or None if the scales vary along a summed axis."""
    name = op.operation.name
    if name == "multiply":
        return ScaledIntegers(x.integers * y.integers, x.factor * y.factor, x.largest * y.largest)
    if x.factor.size > 1 or name not in ("convolution", "dot", "dot_general"):
        return None
    # `axes` maps each axis of y that is not summed to its axis in the result, which may be counted from the end.
    if name == "convolution":
        n, integers = op["dimension_numbers"], convolve(op, x.integers, y.integers)
        axes = {n.kernel_output_feature_dimension: n.output_feature_dimension}
    else:
        n, integers = op.get("dot_dimension_numbers"), contract(op, x.integers, y.integers)
        batch, summed = (n.rhs_batching_dimensions, n.rhs_contracting_dimensions) if n else ([], [0])
        free = [axis for axis in range(y.integers.ndim) if axis not in (*batch, *summed)]
        axes = {axis: at for at, axis in enumerate(batch)} | {a: at - len(free) for at, a in enumerate(free)}
    depth = math.prod(size for axis, size in enumerate(y.integers.shape) if axis not in axes)
    if y.factor.size == 1:
        factor = np.asarray(x.factor.item() * y.factor.item())
    else:  # y has a scale for each position along one axis, which is the only long axis of `factor`
        if (axis := axes.get(int(np.argmax(y.factor.shape)))) is None:
            return None
        factor = x.factor.item() * np.moveaxis(y.factor.reshape(-1, *[1] * (integers.ndim - 1)), 0, axis)
    return ScaledIntegers(integers, factor, max(depth, 1) * x.largest * y.largest)


def _in_integers(op: OpCall, terms: list[ScaledIntegers]) -> list[ScaledIntegers] | None:
    """Return terms whose sum is the op's result, or None if the op needs real numbers."""
    name = op.operation.name
    if name in ("uniform_quantize", "uniform_dequantize", "convert", "add"):
        return terms
    if name == "subtract":
        return [terms[0], terms[1]._replace(integers=-terms[1].integers)]
    fits = len(terms) == 2 and terms[0].largest * terms[1].largest <= 1 << 32  # so int64 has room for their sum
    product = _product(op, *terms) if fits else None
    return None if product is None else [product]


def _unquantized(of: Any) -> Any:
    """Return float32 for a quantized type, and any other as it is."""
    return MlirType(of.shape, np.dtype("float32")) if _quantization(of) else of


def _on_reals(region: Region) -> Region:
    """Return a body without quantized types, so that it is rounded once and not at each of its steps."""
    operations = tuple(
        replace(
            each, operand_types=tuple(map(_unquantized, each.operand_types)), types=tuple(map(_unquantized, each.types))
        )
        for each in region.operations
    )
    return replace(region, types=tuple(map(_unquantized, region.types)), operations=operations)


def _alike(found: list[Quantization]) -> bool:
    """Return whether these are all one quantization. One that varies along an axis is equal only to itself."""
    return len({(x.scale.item(), x.zero_point.item()) if x.scale.size == 1 else id(x) for x in found}) == 1


@handles("uniform_quantize", "uniform_dequantize")
def quantized(op: OpCall, *operands: Tensor) -> Any:
    """Run any op that has a quantized type. It means to dequantize, to do the op, and to quantize.

    There are three ways, of which the first that applies is taken: the op's own handler runs on the stored integers;
    the op is computed exactly in scaled integers; or its handler runs on real numbers.
    """
    operation = op.operation
    sources, targets = list(map(_quantization, operation.operand_types)), list(map(_quantization, operation.types))
    inner = [each for region in operation.regions for each in region.walk()]
    only_orders = operation.name in _ORDERLY.split() or (inner and all(x.name in _ORDERLY.split() for x in inner))
    types = [*operation.operand_types, *operation.types, *(each for x in inner for each in x.operand_types)]
    if operation.name in _UNCHANGED.split() or (only_orders and _alike([*filter(None, map(_quantization, types))])):
        return HANDLERS[operation.name](op, *operands)
    terms = [None if of is None else _scaled_integers(x, of) for x, of in zip(operands, sources, strict=True)]
    is_real = op.type().quantization or op.type().dtype.kind == "f"
    if is_real and None not in terms and (exact := _in_integers(op, [each for each in terms if each])):
        return _result(op, exact)
    if any(x.callee or x.regions or (x.name == "constant" and _quantization(x.types[0])) for x in inner):
        raise ModelError("A body that computes with quantized values cannot have calls, regions or such constants.")
    reals = [x if term is None else _real([term], op.interpreter.real) for x, term in zip(operands, terms, strict=True)]
    plain = replace(
        operation, types=tuple(map(_unquantized, operation.types)), regions=tuple(map(_on_reals, operation.regions))
    )
    is_cast = operation.name.startswith("uniform_")
    results = reals[0] if is_cast else HANDLERS[operation.name](replace(op, operation=plain), *reals)
    results = results if isinstance(results, tuple) else (results,)
    pairs = enumerate(zip(results, targets, strict=True))
    return tuple(x if to is None else _quantize(x, to, op.dtype(position)) for position, (x, to) in pairs)
