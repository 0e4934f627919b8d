"""Every entry of the tables in docs/jax-coverage.md, against JAX."""

import io

import jax
import jax.extend
import pytest
from jax.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import mhlo

import moose_py as pm
from moose_py.compiler.passes.folding import known
from moose_py.frontends.stablehlo.interpreter import HANDLERS
from moose_py.frontends.stablehlo.jax_functions import lowered
from moose_py.frontends.stablehlo.syntax import leaves
from moose_py.ir.text import to_text
from tests.frontends.stablehlo.functions import FUNCTIONS, SLOW_FUNCTIONS
from tests.frontends.stablehlo.modules import MODULES, SLOW_OPS, module_of, stablehlo_ops
from tests.frontends.stablehlo.oracle import FIXED, INPUTS, QUICK, agrees, difference, in_jax, together
from tests.frontends.stablehlo.primitives import ALL, PRIMITIVES, SLOW_PRIMITIVES, UNSUPPORTED
from tests.placements import alice, mir, on, rep, run
from tests.repeats import repeat


def jax_cases(slow):
    return {
        **{name: case for name, case in FUNCTIONS.items() if (name in SLOW_FUNCTIONS) in slow},
        **{f"lax.{name}": case for name, case in PRIMITIVES.items() if (name in SLOW_PRIMITIVES) in slow},
    }


def modules_agree(dtype=FIXED, target=QUICK, placement=rep):
    module = pm.from_stablehlo(module_of(MODULES))
    found = run(module, *INPUTS.values(), dtype=dtype, target=target, placement=placement).outputs.values()
    references = together({name: case.reference for name, case in MODULES.items()}, INPUTS)
    expected = jax.tree.leaves_with_path(in_jax(lambda *arrays: [*references(*arrays).values()], *INPUTS.values()))
    assert not [(path, text) for x, (path, y) in zip(found, expected, strict=True) if (text := difference(x, y))]


@pytest.fixture
def exercised(monkeypatch):
    """The ops that have been given a secret operand, of those that take any."""
    names = {"return"}

    def watched(handler):
        def watch(site, *operands):
            if not operands or any(known(x) is None for x in leaves(list(operands))):
                names.add(site.operation.name)
            return handler(site, *operands)

        return watch

    for name, handler in HANDLERS.items():
        monkeypatch.setitem(HANDLERS, name, watched(handler))
    return names


def test_on_shares(exercised):
    agrees(jax_cases([False]), max_iterations=3)
    modules_agree()
    supported = {name for name, reason in stablehlo_ops().items() if reason is None}
    assert supported - exercised - {"dynamic_iota"} == SLOW_OPS  # whose one operand is a shape
    assert len(supported - SLOW_OPS) >= 90 and len(FUNCTIONS.keys() - SLOW_FUNCTIONS) >= 130
    assert len(PRIMITIVES.keys() - SLOW_PRIMITIVES) >= 80


@pytest.mark.exhaustive
def test_the_slow_ones_on_shares(exercised):
    agrees(jax_cases([True]))
    assert exercised >= SLOW_OPS


@pytest.mark.parametrize(
    "options",
    [
        repeat({"placement": alice}),
        repeat({"placement": mir, "dtype": pm.fixed(24, 40)}),
        repeat({"placement": alice, "dtype": pm.float32, "target": None}),
        repeat({"placement": mir, "dtype": pm.float64, "target": None}),
    ],
)
def test_in_the_clear(options):
    agrees(jax_cases([False, True]), max_iterations=3, **options)
    modules_agree(**options)


def test_the_tables_leave_nothing_out():
    assert sorted([*PRIMITIVES, *UNSUPPORTED]) == ALL
    assert PRIMITIVES.keys() >= SLOW_PRIMITIVES and FUNCTIONS.keys() >= SLOW_FUNCTIONS


@pytest.mark.exhaustive
def test_each_case_uses_its_primitive():
    def names(jaxpr):
        for equation in jaxpr.eqns:
            yield equation.primitive
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from names(inner)

    missing = [
        name
        for name, case in PRIMITIVES.items()
        if getattr(jax.lax.linalg, f"{name}_p", getattr(jax.lax, f"{name}_p", None))
        not in names(jax.make_jaxpr(together({name: case}, INPUTS))(*INPUTS.values()).jaxpr)
    ]
    assert missing == ["stage"]  # which its case binds, and which tracing leaves out of every jaxpr


def test_every_form_and_spelling_gives_the_same_graph():
    chosen = """conv_general_dilated cond dot_general gather scatter_add reduce_window_max scan sort top_k erf argmax
        triangular_solve pad dynamic_slice select_and_scatter_add"""
    function = together({name: PRIMITIVES[name] for name in chosen.split()}, INPUTS)
    text, bytecode = lowered(function, *INPUTS.values()).as_text(), io.BytesIO()
    with make_ir_context():
        module = ir.Module.parse(text)
        module.operation.write_bytecode(bytecode)
        mhlo.register_mhlo_passes()
        passmanager.PassManager.parse("builtin.module(stablehlo-legalize-to-hlo)").run(module.operation)
        other_spelling = str(module)
    assert "mhlo.gather" in other_spelling and "stablehlo." not in other_spelling
    artifact = jax.export.export(jax.jit(function, keep_unused=True), platforms=["tpu"])(*INPUTS.values())

    def graph(source):
        dtypes = [FIXED if x.dtype.kind == "f" else x.dtype for x in INPUTS.values()]
        return on(rep, pm.from_stablehlo(source), dtypes).trace([x.shape for x in INPUTS.values()])

    expected = to_text(graph(text))
    for source in (bytecode.getvalue(), other_spelling, artifact.mlir_module_serialized):
        assert to_text(graph(source)) == expected
