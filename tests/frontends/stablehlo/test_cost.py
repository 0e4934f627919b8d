"""An imported function costs what the same one does in the DSL."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import moose_py as pm
from moose_py.compiler.pipeline import simplify
from moose_py.ir.text import to_text
from tests.frontends.stablehlo.oracle import FIXED, INPUTS, in_jax
from tests.placements import on, rep, run


def test_an_mlp(rng):
    shapes = [(4, 6), (6, 8), (8,), (8, 3), (3,)]
    arrays = [rng.normal(size=shape).astype(np.float32) for shape in shapes]

    def mlp(library):
        return lambda x, w1, b1, w2, b2: library.softmax(library.relu(x @ w1 + b1) @ w2 + b2)

    imported, written = (run(each, *arrays, dtype=FIXED) for each in (pm.from_jax(mlp(nn)), mlp(pm)))
    assert (imported.stats.rounds, imported.stats.bytes_by_link) == (written.stats.rounds, written.stats.bytes_by_link)
    np.testing.assert_allclose(imported.outputs["output_0"], in_jax(mlp(nn), *arrays), atol=1e-5)


def costly_ops(function):
    """What is left for the compiler to expand, but for the ops that only rearrange."""
    graph = simplify(on(rep, function, [FIXED]).trace([INPUTS["x"].shape])).graph
    free = ("reshape", "transpose", "broadcast_to", "constant", "negative", "move")
    return sorted((node.op, node.type.size) for node in graph.nodes if node.op not in free), to_text(graph)


def flax_layer_norm(x):
    mean = x.mean(-1)
    variance = jnp.maximum(0.0, lax.square(x).mean(-1) - lax.square(mean))
    return (x - mean[:, None]) * (lax.rsqrt(variance[:, None] + 1e-6) * x[0])


def folded_layer_norm(x):
    factor = lax.rsqrt(x.var(-1, keepdims=True) + 1e-3) * x[0]
    return x * factor + (x[1] - x.mean(-1, keepdims=True) * factor)


def shifted_layer_norm(x):
    centred = x - x.mean(-1, keepdims=True)
    variance = (centred**2).mean(-1, keepdims=True) - centred.mean(-1, keepdims=True) ** 2
    return centred * lax.rsqrt(nn.relu(variance) + 1e-3)


def from_artifact(function):
    return pm.from_stablehlo(jax.export.export(jax.jit(function))(INPUTS["x"]).mlir_module_serialized)


FORMS = {
    "softmax": (nn.softmax, pm.softmax),
    "softmax without the shift": (lambda x: jnp.exp(x) / jnp.exp(x).sum(0), lambda x: pm.softmax(x, 0)),
    "log_softmax": (nn.log_softmax, pm.log_softmax),
    "logsumexp": (lambda x: nn.logsumexp(x, 1), lambda x: pm.logsumexp(x, 1)),
    "sigmoid": (nn.sigmoid, pm.sigmoid),
    "sigmoid by tanh": (lambda x: 0.5 + 0.5 * jnp.tanh(0.5 * x), pm.sigmoid),
    "silu": (nn.silu, pm.silu),
    "softplus": (nn.softplus, pm.softplus),
    "gelu": (lambda x: nn.gelu(x, False), pm.gelu),
    "gelu by erf": (lambda x: x * (1 + lax.erf(x / np.sqrt(2))) / 2, pm.gelu),
    "gelu by tanh": (nn.gelu, lambda x: pm.gelu(x, True)),
    "gelu, factored": (
        lambda x: 0.5 * x * (1 + jnp.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))),
        lambda x: pm.gelu(x, True),
    ),
    "standardize": (nn.standardize, pm.layer_norm),
    "layer norm": (lambda x: (x - x.mean(1)[:, None]) / jnp.sqrt(x.var(1)[:, None] + 1e-5), pm.layer_norm),
    "Flax's layer norm": (flax_layer_norm, lambda x: pm.layer_norm(x) * x[0]),
    "Keras's layer norm": (shifted_layer_norm, pm.layer_norm),
    "TensorFlow's layer norm": (folded_layer_norm, lambda x: pm.layer_norm(x) * x[0] + x[1]),
    "argmax": (lambda x: x.argmax(1), lambda x: pm.cast(pm.argmax(x, 1), pm.int32)),
    "argmin": (lambda x: x.argmin(0), lambda x: pm.cast(pm.argmin(x, 0), pm.int32)),
    "std": (lambda x: x.std(1, ddof=1), lambda x: pm.std(x, 1, ddof=1)),
    "sort": (jnp.sort, pm.sort),
    "cumsum": (lambda x: x.cumsum(1), lambda x: pm.cumsum(x, 1)),
}


@pytest.mark.parametrize("name", FORMS)
def test_an_expanded_form_becomes_the_native_op(name):
    (found, text), (expected, _) = costly_ops(pm.from_jax(FORMS[name][0])), costly_ops(FORMS[name][1])
    assert found == expected, text


def test_a_long_mean_is_one():
    graph = on(rep, pm.from_jax(jnp.mean), [FIXED]).trace([(2**24 + 1,)])
    assert [node.op for node in graph.nodes if node.op in ("sum", "mean")] == ["mean"]


def test_an_artifact_keeps_its_gelu():
    assert costly_ops(from_artifact(FORMS["gelu"][0]))[0] == costly_ops(pm.gelu)[0]


def test_a_causal_mask_is_free():
    masked = pm.from_jax(lambda x: nn.softmax(jnp.where(np.tri(2, 3, dtype=bool), x, -np.inf)))
    a, b = (pm.compile(on(rep, each, [FIXED]), {"x0": INPUTS["x"]}) for each in (masked, pm.softmax))
    assert (a.rounds, a.bytes_sent) == (b.rounds, b.bytes_sent)
