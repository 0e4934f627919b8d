"""Converts MLIR's types and attributes to Python values."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import chlo, mhlo, stablehlo

from moose_py.frontends.stablehlo.syntax import MOST_ELEMENTS, MlirType, MlirValueType, Quantization, passed_limit
from moose_py.ir.limits import MOST_AXES, MOST_PUBLIC_ELEMENTS
from moose_runtime.values import Array, Shape

BUFFERIZED = "it is bufferized (LMHLO). Export the module while it still works on tensors"

# jaxlib has no binding for quantized types, so their fields are taken from the form in which MLIR prints them.
_QUANTIZED = re.compile(r"!quant\.uniform<(u?)i?(\d+)(?:<(-?\d+):(-?\d+)>)?:\w+(?::(\d+))?, \{?([^{}]*)\}?>")

# These are the fields of each class of MLIR attribute that becomes a `SimpleNamespace`.
_STRUCTURES = {
    "ConvDimensionNumbers": """input_batch_dimension input_feature_dimension input_spatial_dimensions
        kernel_input_feature_dimension kernel_output_feature_dimension kernel_spatial_dimensions
        output_batch_dimension output_feature_dimension output_spatial_dimensions""",
    "DotDimensionNumbers": """lhs_batching_dimensions rhs_batching_dimensions lhs_contracting_dimensions
        rhs_contracting_dimensions""",
    "GatherDimensionNumbers": """offset_dims collapsed_slice_dims operand_batching_dims start_indices_batching_dims
        start_index_map index_vector_dim""",
    "RaggedDotDimensionNumbers": """lhs_batching_dimensions rhs_batching_dimensions lhs_contracting_dimensions
        rhs_contracting_dimensions lhs_ragged_dimensions rhs_group_dimensions""",
    "ScatterDimensionNumbers": """update_window_dims inserted_window_dims input_batching_dims
        scatter_indices_batching_dims scattered_dims_to_operand_dims index_vector_dim""",
}
_ENUMERATIONS = ("ComparisonDirectionAttr", "ComparisonTypeAttr", "TransposeAttr")
_STORAGE_ENCODINGS = ("#stablehlo.bounds", "#mhlo.type_extensions", "#sparse_tensor.")  # which change no value

Resources = Callable[[], dict[str, str]]  # a module's blobs by name, in hexadecimal


class UnreadableError(Exception):
    """A type or a constant has no meaning here. The message says why."""


def _integer_dtype(bits: int, unsigned: bool) -> np.dtype[Any]:
    return np.dtype(f"uint{bits}" if unsigned else f"int{bits}")


def _quantized(text: str, shape: Shape) -> MlirType:
    """Parse a uniformly quantized element type from its printed form.

    `!quant.uniform<i8<-127:127>:f32:1, {0.5:3, 0.25}>` is stored as int8, from -127 to 127. Along axis 1 it has the
    scales 0.5 and 0.25, and the zero points 3 and 0. The limits and the axis are optional.
    """
    if (match := _QUANTIZED.fullmatch(text)) is None or int(match[2]) > 32:
        raise UnreadableError(f"{text[:60]} is not quantized uniformly, per tensor or per axis")
    unsigned, bits = bool(match[1]), int(match[2])
    lowest = 0 if unsigned else -(1 << (bits - 1))
    limits = (int(match[3]), int(match[4])) if match[3] else (lowest, lowest + (1 << bits) - 1)
    pairs = [each.partition(":") for each in match[6].split(",")]
    along = [-1 if axis == int(match[5]) else 1 for axis in range(len(shape))] if match[5] else []
    # MLIR prints some floats as their bits, in hexadecimal.
    scales = [np.uint64(int(each, 16)).view(np.float64) if "x" in each else float(each) for each, _, _ in pairs]
    scale, zero_point = np.reshape(scales, along), np.reshape([int(each or 0) for _, _, each in pairs], along)
    storage = _integer_dtype(max(8, 1 << (bits - 1).bit_length()), unsigned)  # the width goes up to a power of two
    return MlirType(shape, storage, Quantization(scale, zero_point, *limits))


def _dtype(element: Any) -> np.dtype[Any]:
    """Return the NumPy dtype for an element type. Floats that NumPy lacks become float32."""
    if isinstance(element, ir.FloatType):
        return np.dtype({"f16": "float16", "f64": "float64"}.get(str(element), "float32"))
    if isinstance(element, ir.IndexType):
        return np.dtype("int64")
    if isinstance(element, ir.IntegerType) and element.width in (1, 8, 16, 32, 64):
        return np.dtype("bool") if element.width == 1 else _integer_dtype(element.width, element.is_unsigned)
    if isinstance(element, ir.ComplexType):
        raise UnreadableError("complex numbers are not supported")
    raise UnreadableError(f"there is no dtype for {element}")


def _shape(source: Any, most: int = MOST_ELEMENTS) -> Shape:
    """Return the shape of a tensor type, if it is within the limits."""
    if source.rank > MOST_AXES:
        raise UnreadableError(f"a tensor has {source.rank} axes, and the limit is {MOST_AXES}")
    if limit := passed_limit(shape := tuple(source.shape), most):
        raise UnreadableError(f"a tensor has the shape {shape}, and the limit is {limit}")
    return shape


def value_type(source: Any) -> MlirValueType:
    """Return the type of a value, or raise UnreadableError if it is not a static tensor or a tuple of them."""
    if isinstance(source, ir.TupleType):
        return [value_type(source.get_type(number)) for number in range(source.num_types)]
    if isinstance(source, ir.MemRefType | ir.UnrankedMemRefType):
        raise UnreadableError(BUFFERIZED)
    if not isinstance(source, ir.RankedTensorType | ir.UnrankedTensorType):
        raise UnreadableError(f"{source} is not a tensor")
    if not source.has_static_shape:
        raise UnreadableError(f"{source} has a dynamic shape. Export the module with fixed sizes")
    if source.encoding is not None and not str(source.encoding).startswith(_STORAGE_ENCODINGS):
        raise UnreadableError(f"it is not known what the encoding {str(source.encoding)[:80]} of a tensor does")
    shape = _shape(source)
    if (text := str(source.element_type)).startswith("!quant."):
        return _quantized(text, shape)
    return MlirType(shape, _dtype(source.element_type))


def _dense(attribute: Any) -> Array:
    """Return the array of a dense constant. One that repeats a value takes no memory."""
    shape, element = _shape(attribute.type, MOST_PUBLIC_ELEMENTS), attribute.type.element_type
    narrow = isinstance(element, ir.IntegerType) and element.width in (2, 4)
    dtype = np.dtype("int8") if narrow else _dtype(element)
    if attribute.is_splat and not narrow:
        return np.broadcast_to(np.array(attribute.get_splat_value().value).astype(dtype), shape)
    if narrow or (dtype == np.float32 and str(element) != "f32"):  # NumPy lacks the type, so MLIR converts it
        source, wide = attribute.type, ir.RankedTensorType.get(shape, ir.Type.parse("i8" if narrow else "f32"))
        body = f"%0 = stablehlo.convert %x : ({source}) -> {wide}\nreturn %0 : {wide}"
        module = ir.Module.parse(f"func.func @main(%x: {source}) -> {wide} {{ {body} }}")
        [attribute] = stablehlo.eval_module(module, [attribute])
    return np.array(attribute, dtype).reshape(shape)


def _resource(attribute: Any, resources: Resources) -> Array:
    """Return the array of a constant whose data stand in the module's resources."""
    name = str(attribute).removeprefix("dense_resource<").rpartition("> :")[0]
    element = attribute.type.element_type
    dtype = np.dtype(ml_dtypes.bfloat16) if str(element) == "bf16" else _dtype(element)
    data = bytes.fromhex(resources().get(name, ""))[4:]  # a blob starts with four bytes that give its alignment
    if len(data) != math.prod(attribute.type.shape) * dtype.itemsize:
        raise UnreadableError(f"the module does not hold the data of {attribute}")
    return np.frombuffer(data, dtype).astype(_dtype(element)).reshape(_shape(attribute.type))


def attribute_value(attribute: Any, resources: Resources) -> Any:
    """Return an attribute as a Python value, or None if it is of a kind that no handler reads."""
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.FlatSymbolRefAttr):
        return attribute.value
    if isinstance(attribute, ir.StringAttr):
        return attribute.value_bytes.decode(errors="replace")
    if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr):
        return np.array(list(attribute), np.int64)
    if isinstance(attribute, ir.DenseElementsAttr):
        return _dense(attribute)
    if isinstance(attribute, ir.DictAttr):
        return {each.name: attribute_value(each.attr, resources) for each in attribute}
    if isinstance(attribute, ir.ArrayAttr):
        return [attribute_value(each, resources) for each in attribute]
    if str(attribute).startswith("dense_resource<"):
        return _resource(attribute, resources)
    for dialect in (stablehlo, chlo, mhlo):
        for name in (*_ENUMERATIONS, *_STRUCTURES):
            if (kind := getattr(dialect, name, None)) is not None and kind.isinstance(attribute):
                if name in _ENUMERATIONS:
                    return kind(attribute).value
                return SimpleNamespace(**{key: getattr(kind(attribute), key) for key in _STRUCTURES[name].split()})
    return None
