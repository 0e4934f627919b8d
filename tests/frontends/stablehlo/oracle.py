"""Runs JAX functions here, on inputs that a client shares, and in JAX itself."""

import warnings
from types import SimpleNamespace

import jax
import numpy as np

import moose_py as pm
from moose_py.ir.ops import OPS
from tests.placements import rep, run

JAX_VERSION = jax.__version_info__[:2]
FIXED = pm.fixed(14, 23)
# Spares the compiler its choice of methods.
QUICK = pm.Target(methods={name: "table" for name, op in OPS.items() if op.nonlinear and name != "piecewise"})
# XLA's compiler would otherwise take most of the tests' time.
_UNOPTIMIZED = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
    **({"xla_cpu_use_fusion_emitters": False} if JAX_VERSION < (0, 11) else {}),
}


def f32(*rows):
    return np.array(rows[0] if len(rows) == 1 else rows, np.float32)


INPUTS = {
    "x": f32([-2.5, 0.5, 1.5], [3.25, -0.75, 1.5]),
    "y": f32([1.25, 0.5, -2], [-0.5, 3, 2.75]),
    "z": f32([0, -1.5, 0], [2, 0, 0]),
    "pos": f32([0.25, 1.5, 7], [2, 30.5, 1.125]),
    "unit": f32([-0.875, 0, 0.25], [0.5, -0.125, 0.75]),
    "row": f32([2, -1, 0.5, 3, -1]),
    "spd": f32([4, 1, -0.5], [1, 3, 0.25], [-0.5, 0.25, 2]),
    "image": (np.arange(32, dtype=np.float32).reshape(1, 2, 4, 4) * 7 % 11 - 5) / 4,
    "i": np.array([[-7, 12, 0], [100, -128, 5]], np.int8),
    "j": np.array([[2, -5, 3], [7, 1, 0]], np.int8),
    "k": np.array([2, 0, 1, 2], np.int32),
    "n": np.array(1, np.int32),
    "u": np.array([200, 3, 0, 77], np.uint8),
    "p": np.array([[True, False, True], [False, False, True]]),
    "q": np.array([[True, True, False], [False, True, True]]),
}


def in_jax(function, *arrays):
    with warnings.catch_warnings(action="ignore"):
        return jax.jit(function).lower(*arrays).compile(_UNOPTIMIZED)(*arrays)


def here(function, *arrays, dtype=FIXED, placement=rep, target=QUICK, **options):
    """The leaves of the result."""
    imported = pm.from_jax(function, **options)
    result = run(lambda *xs: jax.tree.leaves(imported(*xs)), *arrays, dtype=dtype, placement=placement, target=target)
    return list(result.outputs.values())


def difference(found, expected, tolerance=2e-5):
    """What is wrong, or None. Integers and booleans must be equal."""
    found, expected = np.asarray(found), np.asarray(expected)
    if expected.dtype.kind in "biu":
        right = found.dtype == expected.dtype and np.array_equal(found, expected)
    else:
        expected = expected.astype(np.float64)
        right = found.shape == expected.shape and np.allclose(found, expected, tolerance, tolerance, equal_nan=True)
    return None if right else f"{found!r}, and JAX gives {expected!r}"


def together(cases, inputs):
    """One function of arrays, from cases that are functions of those by name."""

    def all_cases(*arrays):
        named = SimpleNamespace(**dict(zip(inputs, arrays, strict=True)))
        return {name: case(named) for name, case in cases.items()}

    return all_cases


def agrees(cases, inputs=INPUTS, tolerance=2e-5, **options):
    """All cases in one program."""
    expected = jax.tree.leaves_with_path(in_jax(together(cases, inputs), *inputs.values()))
    found = here(together(cases, inputs), *inputs.values(), **options)
    wrong = {
        jax.tree_util.keystr(path): text
        for (path, want), got in zip(expected, found, strict=True)
        if (text := difference(got, want, tolerance))
    }
    assert not wrong, "\n".join(f"{name}: {text}" for name, text in wrong.items())
