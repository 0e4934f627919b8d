"""A case for each `jax.numpy` and `jax.nn` function that docs/jax-coverage.md lists."""

from operator import attrgetter

import jax
import jax.numpy as jnp

# Each line names inputs, and the functions that take them.
_PLAIN = """
x: abs absolute negative positive sign square ceil floor rint round around trunc exp exp2 expm1 sin cos tan sinh cosh
x: tanh arctan arcsinh cbrt deg2rad rad2deg degrees radians sinc reciprocal isfinite isinf isnan isneginf isposinf
x: nan_to_num real imag conj fabs sum prod mean var std max min amax amin ptp argmax argmin cumsum cumprod average
x: nansum nanprod nanmean nanmax nanmin nanargmax nanargmin nancumsum sort argsort median ravel transpose flip fliplr
x: flipud rot90 squeeze atleast_1d atleast_2d atleast_3d tril triu diagonal trace diff ediff1d copy zeros_like ones_like
x: matrix_transpose cov modf gradient trapezoid linalg.norm
pos: log log2 log10 log1p sqrt
unit: arcsin arccos arctanh
z: count_nonzero any all logical_not
row: diag diagflat vander
spd: linalg.cholesky linalg.inv linalg.det
i: invert bitwise_not bitwise_count
u: unpackbits
p: packbits
x y: add subtract multiply divide true_divide maximum minimum fmax fmin equal not_equal less less_equal greater
x y: greater_equal arctan2 hypot logaddexp logaddexp2 heaviside isclose allclose array_equal inner outer vdot vecdot
x y: kron cross append tensordot
pos unit: power float_power
x spd: dot matmul
row row: convolve correlate polyval polyadd polymul
i j: bitwise_and bitwise_or bitwise_xor left_shift right_shift floor_divide mod remainder fmod divmod isin
p q: logical_and logical_or logical_xor
p x y: where
row k: take
x: nn.relu nn.relu6 nn.sigmoid nn.softplus nn.sparse_plus nn.sparse_sigmoid nn.soft_sign nn.silu nn.swish nn.mish
x: nn.log_sigmoid nn.leaky_relu nn.hard_sigmoid nn.hard_silu nn.hard_swish nn.hard_tanh nn.elu nn.celu nn.selu nn.gelu
x: nn.squareplus nn.tanh nn.identity nn.softmax nn.log_softmax nn.logsumexp nn.logmeanexp nn.standardize
image: nn.glu
pos: nn.log1mexp
"""


def _case(name, inputs):
    function = attrgetter(name)(jax if name.startswith("nn.") else jnp)
    return lambda v: function(*(getattr(v, each) for each in inputs))


FUNCTIONS = {
    name: _case(name, inputs.split())
    for inputs, names in (line.split(":") for line in _PLAIN.strip().splitlines())
    for name in names.split()
}
FUNCTIONS |= {
    name: lambda v, name=name: getattr(jnp, name)([v.x, v.y])
    for name in ["concatenate", "stack", "hstack", "vstack", "dstack", "column_stack", "block"]
}
FUNCTIONS |= {
    "arccosh": lambda v: jnp.arccosh(v.pos + 1),
    "array_split": lambda v: jnp.array_split(v.row, 2),
    "astype": lambda v: (jnp.astype(v.x, jnp.int32), jnp.astype(v.x * 100, jnp.uint8), jnp.astype(v.i, float)),
    "bincount": lambda v: jnp.bincount(v.k, length=3),
    "broadcast_to": lambda v: jnp.broadcast_to(v.x, (2, 2, 3)),
    "choose": lambda v: jnp.choose(v.k[:3], v.spd, mode="clip"),
    "clip": lambda v: jnp.clip(v.x, -1, v.pos),
    "delete": lambda v: jnp.delete(v.row, 1),
    "digitize": lambda v: jnp.digitize(v.x, jnp.array([-1.0, 1, 2]), method="compare_all"),
    "einsum": lambda v: jnp.einsum("ij,kj,jl->ikl", v.x, v.y, v.spd),
    "expand_dims": lambda v: jnp.expand_dims(v.x, 1),
    "full_like": lambda v: jnp.full_like(v.x, v.row[0]),
    "insert": lambda v: jnp.insert(v.row, 2, v.x[0, 0]),
    "lexsort": lambda v: jnp.lexsort((v.x[0], v.z[0])),
    "linalg.matrix_power": lambda v: jnp.linalg.matrix_power(v.spd, 3),
    "linspace": lambda v: jnp.linspace(v.row[0], v.row[1], 4),
    "meshgrid": lambda v: jnp.meshgrid(v.row, v.x[0]),
    "moveaxis": lambda v: jnp.moveaxis(v.image, 1, -1),
    "nonzero": lambda v: jnp.nonzero(v.p[0], size=2),
    "pad": lambda v: (jnp.pad(v.x, 1, constant_values=v.row[0]), jnp.pad(v.x, 2, "reflect")),
    "put_along_axis": lambda v: jnp.put_along_axis(v.x, v.k[:2, None], v.y[:, :1], 1, inplace=False),
    "quantile": lambda v: jnp.quantile(v.x, 0.3),
    "repeat": lambda v: jnp.repeat(v.x, 2, 1),
    "reshape": lambda v: jnp.reshape(v.x, (3, 2)),
    "roll": lambda v: jnp.roll(v.x, 1, 1),
    "searchsorted": lambda v: jnp.searchsorted(jnp.cumsum(v.pos[0]), v.row[0]),
    "select": lambda v: jnp.select([v.p, v.q], [v.x, v.y], 7),
    "split": lambda v: jnp.split(v.x, 3, 1),
    "swapaxes": lambda v: jnp.swapaxes(v.image, 1, 3),
    "take_along_axis": lambda v: jnp.take_along_axis(v.x, v.k.reshape(2, 2), 1),
    "tile": lambda v: jnp.tile(v.x, (2, 2)),
    "nn.dot_product_attention": lambda v: jax.nn.dot_product_attention(*[v.x[:, None]] * 3, is_causal=True),
    "nn.one_hot": lambda v: jax.nn.one_hot(v.k, 3),
}

# Too slow to compile for every run of the tests, so left to `make test-exhaustive`.
_SLOW = """allclose arccos arccosh arcsin arcsinh arctan arctanh astype bincount choose cosh digitize divmod float_power
    fmod hypot insert isin lexsort linalg.cholesky linalg.inv linalg.norm log10 logaddexp logaddexp2 median mod
    nn.celu nn.dot_product_attention nn.log1mexp nn.logmeanexp nn.mish nn.selu nn.soft_sign nn.squareplus nonzero
    put_along_axis quantile remainder floor_divide searchsorted sinc sinh vander cov nanargmax nanargmin isclose exp2
    nn.glu nn.log_sigmoid reciprocal nn.logsumexp nn.swish nn.silu nn.elu argsort packbits unpackbits
    cumprod nanprod nanmean ptp nanmin nn.sparse_plus nn.hard_swish nn.hard_silu nn.standardize nn.log_softmax take
    take_along_axis heaviside log2 power"""
SLOW_FUNCTIONS = set(_SLOW.split())
