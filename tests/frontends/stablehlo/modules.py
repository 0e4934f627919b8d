"""Cases in MLIR, for the ops that JAX does not emit. Each has what JAX computes in its place."""

import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxlib.mlir.dialects import stablehlo

from moose_py.frontends.stablehlo.support import HANDLERS, REFUSED
from tests.frontends.stablehlo.oracle import INPUTS

_ELEMENTS = {"float32": "f32", "int8": "i8", "int32": "i32", "uint8": "ui8", "bool": "i1"}


SLOW_OPS = {"reduce_precision"}  # which only `make test-exhaustive` runs


def stablehlo_ops():
    """Every op of the dialect, with the reason why it is refused, or None."""
    names = sorted({getattr(each, "OPERATION_NAME", "").partition(".")[2] for each in vars(stablehlo).values()} - {""})
    return {name: None if name in (*HANDLERS, "return") else REFUSED[name] for name in names}


def tensor_type(array):
    return f"tensor<{''.join(f'{size}x' for size in array.shape)}{_ELEMENTS[array.dtype.name]}>"


def expanded(text):
    """With `[[2x3xf32]]` for a tensor type, `$x` for that of an input, and `s.` for the dialect."""
    text = re.sub(r"\$(\w+)", lambda match: tensor_type(INPUTS[match[1]]), text)
    return re.sub(r"\bs\.", "stablehlo.", re.sub(r"\[\[([\dx]*(?:[bfiu!][^\]]*))\]\]", r"tensor<\1>", text))


class Case(NamedTuple):
    """`body` uses the inputs by name, and ends with an op whose results are the case's."""

    body: str
    reference: object

    def function(self, name):
        *before, last = expanded(self.body).strip().split(";")
        types = re.findall(r"tensor<[^>]*>", last.rpartition("->")[2])
        results = ", ".join(f"%r#{position}" for position in range(len(types)))
        body = "\n".join([*before, f"%r:{len(types)} = {last}", f"func.return {results} : {', '.join(types)}"])
        return f"func.func private @{name}({PARAMETERS}) -> ({', '.join(types)}) {{\n{body}\n}}", types


PARAMETERS = ", ".join(f"%{name}: {tensor_type(array)}" for name, array in INPUTS.items())


def module_of(cases):
    functions, calls, results, types = [], [], [], []
    operands = f"({', '.join(f'%{name}' for name in INPUTS)}) : ({', '.join(map(tensor_type, INPUTS.values()))})"
    for name, case in cases.items():
        text, own = case.function(f"of_{name}")
        functions.append(text)
        calls.append(f"%of_{name}:{len(own)} = call @of_{name}{operands} -> ({', '.join(own)})")
        results += [f"%of_{name}#{position}" for position in range(len(own))]
        types += own
    body = "\n".join([*calls, f"return {', '.join(results)} : {', '.join(types)}"])
    return "\n".join([f"func.func @main({PARAMETERS}) -> ({', '.join(types)}) {{\n{body}\n}}", *functions, _HELPER])


def _sizes(name, *values):
    return f"%{name} = s.constant dense<{list(values)}> : [[{len(values)}xi64]];"


def _normalized(x, scale, offset, mean=None, variance=None):
    mean, variance = (x.mean(0), x.var(0)) if mean is None else (mean, variance)
    return (x - mean) / jnp.sqrt(variance + 0.25) * scale + offset


def _rounded(x):
    """Through a scale of 0.5 and a zero point of -3, which is odd and so decides ties."""
    return (jnp.round(jnp.clip(x * 2 - 3, -128, 127)) + 3) / 2


def _norm_gradients(v):
    return jax.vjp(_normalized, v.spd, v.pos[0], v.pos[0])[1](v.spd * v.spd)


_HELPER = expanded("func.func private @twice(%a: $x) -> $x { %0 = s.add %a, %a : $x\nreturn %0 : $x }")
_ROW = "%v = s.slice %pos [0:1, 0:3] : ($pos) -> [[1x3xf32]]; %w = s.reshape %v : ([[1x3xf32]]) -> [[3xf32]];"
_W, _NORM = "[[3xf32]]", "{epsilon = 0.25 : f32, feature_index = 1}"
_Q, _PER_AXIS = (
    "[[2x3x!quant.uniform<i8:f32, 0.5:-3>]]",
    "[[3x3x!quant.uniform<i8<-127:127>:f32:1, {0.25, 0.5, 0.125}>]]",
)
_FINE = "[[2x3x!quant.uniform<i8:f32, 0.25>]]"
_CONVOLUTION = """dimension_numbers = #s.conv<[b, f, 0, 1]x[o, i, 0, 1]->[b, f, 0, 1]>, feature_group_count = 1,
    batch_group_count = 1"""

MODULES = {
    "batch_norm_inference": Case(
        f'{_ROW} "s.batch_norm_inference"(%x, %w, %w, %w, %w) {_NORM} : ($x, {_W}, {_W}, {_W}, {_W}) -> $x',
        lambda v: _normalized(v.x, *[v.pos[0]] * 4),
    ),
    "batch_norm_training": Case(
        f'{_ROW} "s.batch_norm_training"(%spd, %w, %w) {_NORM} : ($spd, {_W}, {_W}) -> ($spd, {_W}, {_W})',
        lambda v: (_normalized(v.spd, v.pos[0], v.pos[0]), v.spd.mean(0), v.spd.var(0)),
    ),
    "batch_norm_grad": Case(
        f"""{_ROW} %g = s.multiply %spd, %spd : $spd;
        %t:3 = "s.batch_norm_training"(%spd, %w, %w) {_NORM} : ($spd, {_W}, {_W}) -> ($spd, {_W}, {_W});
        "s.batch_norm_grad"(%spd, %w, %t#1, %t#2, %g) {_NORM} : ($spd, {_W}, {_W}, {_W}, $spd) -> ($spd, {_W}, {_W})""",
        _norm_gradients,
    ),
    "broadcast": Case("s.broadcast %row, sizes = [2] : ($row) -> [[2x5xf32]]", lambda v: lax.broadcast(v.row, (2,))),
    "composite": Case('s.composite "my.twice" %x {decomposition = @twice} : ($x) -> $x', lambda v: 2 * v.x),
    "dot": Case("s.dot %x, %spd : ($x, $spd) -> $x", lambda v: v.x @ v.spd),
    "dynamic_broadcast_in_dim": Case(
        _sizes("s", 5, 2) + "s.dynamic_broadcast_in_dim %row, %s, dims = [0] : ($row, [[2xi64]]) -> [[5x2xf32]]",
        lambda v: lax.broadcast_in_dim(v.row, (5, 2), (0,)),
    ),
    "dynamic_conv": Case(
        f"""%s = s.constant dense<[[1, 0], [0, 2]]> : [[2x2xi64]];
        "s.dynamic_conv"(%image, %image, %s) {{{_CONVOLUTION}, window_reversal = array<i1: true, false>}}
        : ($image, $image, [[2x2xi64]]) -> [[1x1x2x3xf32]]""",
        lambda v: lax.conv_general_dilated(v.image, v.image[:, :, ::-1], (1, 1), [(1, 0), (0, 2)]),
    ),
    "dynamic_gather": Case(
        _sizes("s", 1, 2)
        + """"s.dynamic_gather"(%spd, %k, %s) {dimension_numbers = #s.gather<offset_dims = [1],
        collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>}
        : ($spd, $k, [[2xi64]]) -> [[4x2xf32]]""",
        lambda v: v.spd[v.k, :2],
    ),
    "dynamic_iota": Case(
        _sizes("s", 4) + "%c = s.dynamic_iota %s, dim = 0 : ([[1xi64]]) -> $k; s.add %c, %k : ($k, $k) -> $k",
        lambda v: jnp.arange(4) + v.k,
    ),
    "dynamic_pad": Case(
        _sizes("s", 1) + "s.dynamic_pad %k, %n, %s, %s, %s : ($k, $n, [[1xi64]], [[1xi64]], [[1xi64]]) -> [[9xi32]]",
        lambda v: lax.pad(v.k, v.n, [(1, 1, 1)]),
    ),
    "dynamic_reshape": Case(
        _sizes("s", 6) + "s.dynamic_reshape %x, %s : ($x, [[1xi64]]) -> [[6xf32]]", lambda v: v.x.ravel()
    ),
    "einsum": Case('s.einsum %x, %y, config = "ab,cb->ca" : ($x, $y) -> [[2x2xf32]]', lambda v: v.y @ v.x.T),
    "get_dimension_size": Case("s.get_dimension_size %x, dim = 1 : ($x) -> $n", lambda v: np.int32(3)),
    "if": Case(
        """%c = s.compare GT, %n, %n : ($n, $n) -> [[i1]]; %d = s.convert %n : ($n) -> [[i1]];
        %e = "s.if"(%c) ({ s.return %y : $x }, { s.return %z : $x }) : ([[i1]]) -> $x;
        "s.if"(%d) ({ s.return %e, %x : $x, $x }, { s.return %y, %y : $x, $x }) : ([[i1]]) -> ($x, $x)""",
        lambda v: (v.z, v.x),
    ),
    "imag": Case("s.imag %x : ($x) -> $x", lambda v: jnp.imag(v.x)),
    "logistic": Case("s.logistic %x : ($x) -> $x", lambda v: jax.nn.sigmoid(v.x)),
    "map": Case(
        """"s.map"(%x, %i) ({ ^bb0(%a: [[f32]], %b: [[i8]]): %c = s.convert %b : ([[i8]]) -> [[f32]]
        %d = s.reshape %c : ([[f32]]) -> [[f32]] %e = s.subtract %a, %d : [[f32]] s.return %e : [[f32]] })
        {dimensions = array<i64: 0, 1>} : ($x, $i) -> $x""",
        lambda v: v.x - v.i,
    ),
    "real": Case("s.real %x : ($x) -> $x", lambda v: jnp.real(v.x)),
    "real_dynamic_slice": Case(
        _sizes("a", 2)
        + _sizes("b", 5)
        + "s.real_dynamic_slice %row, %a, %b, %a : ($row, [[1xi64]], [[1xi64]], [[1xi64]]) -> [[2xf32]]",
        lambda v: v.row[2:5:2],
    ),
    "torch_index_select": Case(
        '"s.torch_index_select"(%x, %k) {dim = 1, batch_dims = 0} : ($x, $k) -> [[2x4xf32]]', lambda v: v.x[:, v.k]
    ),
    "tuple": Case(
        "%t = s.tuple %x, %k : tuple<$x, $k>; s.get_tuple_element %t[1] : (tuple<$x, $k>) -> $k", lambda v: v.k
    ),
    "unary_einsum": Case('s.unary_einsum %x, config = "ab->b" : ($x) -> [[3xf32]]', lambda v: v.x.sum(0)),
    "uniform_quantize": Case(
        f"""%a = s.uniform_quantize %pos : ($x) -> {_Q}; %b = s.uniform_quantize %spd : ($spd) -> {_PER_AXIS};
        %c = s.dot_general %a, %b, contracting_dims = [1] x [0] : ({_Q}, {_PER_AXIS}) -> {_Q};
        s.uniform_dequantize %c : ({_Q}) -> $x""",
        lambda v: _rounded(_rounded(v.pos) @ v.spd.at[2, 1].set(0)),
    ),
    "ties": Case(
        f"""%a = s.uniform_quantize %x : ($x) -> {_FINE}; %b = s.uniform_quantize %a : ({_FINE}) -> {_Q};
        s.uniform_dequantize %b : ({_Q}) -> $x""",
        lambda v: _rounded(v.x),
    ),
    "chlo": Case(
        f"""{_ROW} %a = chlo.broadcast_add %x, %w {{broadcast_dimensions = array<i64: 1>}} : ($x, {_W}) -> $x;
        %b = "chlo.constant_like"(%x) {{value = 1.5 : f32}} : ($x) -> $x; %c = chlo.is_inf %a : $x -> $p;
        chlo.broadcast_select %c, %b, %a : ($p, $x, $x) -> $x""",
        lambda v: v.x + v.pos[0],
    ),
    "ragged_dot": Case(
        """%s = s.slice %k [1:3] : ($k) -> [[2xi32]]; %a = s.slice %image [0:1, 0:2, 0:3, 0:2] : ($image)
        -> [[1x2x3x2xf32]]; %b = s.reshape %a : ([[1x2x3x2xf32]]) -> [[2x3x2xf32]];
        "chlo.ragged_dot"(%x, %b, %s) {ragged_dot_dimension_numbers = #chlo.ragged_dot<lhs_contracting_dimensions = [1],
        rhs_contracting_dimensions = [1], lhs_ragged_dimensions = [0], rhs_group_dimensions = [0]>}
        : ($x, [[2x3x2xf32]], [[2xi32]]) -> [[2x2xf32]]""",
        lambda v: lax.ragged_dot(v.x, v.image[0, :, :3, :2], v.k[1:3]),
    ),
}
