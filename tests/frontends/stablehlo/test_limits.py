"""Modules that nest too deeply, declare huge tensors, or have attributes whose effect is not known."""

import io
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import moose_py as pm
from moose_py.frontends.stablehlo import parsing
from tests.frontends.stablehlo.modules import expanded
from tests.frontends.stablehlo.oracle import FIXED, f32
from tests.placements import alice, evaluate, on, rep
from tests.repeats import repeat


def refusal(source):
    with pytest.raises(pm.ModelError) as caught:
        pm.from_stablehlo(source)
    return str(caught.value)


def main(body="", attributes="", arguments=""):
    return expanded(
        f"func.func @main(%x: [[f32]]{arguments}) -> [[f32]] {attributes} {{ {body}\nreturn %x : [[f32]] }}"
    )


def aliases(sigil, first, form, count):
    """Each alias is `form` around the one before."""
    lines = (f"{sigil}a{n + 1} = {form.replace('@', f'{sigil}a{n}')}\n" for n in range(count))
    return f"{sigil}a0 = {first}\n{''.join(lines)}"


def branches(depth):
    opening, closing = '"s.if"(%p) ({', "s.return }, { s.return }) : ([[i1]]) -> ()\n"
    return main(opening * depth + closing * depth, arguments=", %p: [[i1]]")


def calls(depth):
    functions = (f"func.func private @f{n}() {{ call @f{n + 1}() : () -> ()\nreturn }}\n" for n in range(1, depth))
    return main("call @f1() : () -> ()") + "".join(functions) + f"func.func private @f{depth}() {{ return }}"


NESTED = {
    "modules": lambda n: "module {" * n + "}" * n,
    "regions": branches,
    "arrays": lambda n: main(attributes=f"attributes {{jax.a = {'[' * n}{']' * n}}}"),
    "dictionaries": lambda n: main(attributes=f"attributes {{jax.a = {'{a = ' * n}1{'}' * n}}}"),
    "elements": lambda n: main(f"%c = s.constant dense<{'[' * n}1{']' * n}> : tensor<{'1x' * n}i32>"),
    "tuples": lambda n: main(arguments=f", %t: {'tuple<' * n}{'>' * n}"),
    "function types": lambda n: main(arguments=f", %t: {'() -> (' * n}{')' * n}"),
    "locations": lambda n: main() + " loc(" + '"a"(' * n + "unknown" + ")" * (n + 1),
    "aliased arrays": lambda n: aliases("#", "[]", "[@]", n) + main(attributes=f"attributes {{jax.a = #a{n}}}"),
    "aliased tuples": lambda n: aliases("!", "tuple<>", "tuple<@>", n) + main(arguments=f", %t: !a{n}"),
    "aliased locations": lambda n: f"{main()} loc(#a{n})\n" + aliases("#", 'loc("a")', 'loc(callsite(@ at "b"))', n),
}


@pytest.mark.parametrize("kind", NESTED)
def test_deep_text_is_refused(kind):
    assert "nested too deeply. The limit is 512" in refusal(NESTED[kind](20_000))


def as_bytecode(text):
    """MLIR needs a large stack for these modules."""

    def written():
        with parsing.new_context():
            parsing.parse_module(text.encode()).operation.write_bytecode(file := io.BytesIO())
        return file.getvalue()

    usual = threading.stack_size(1 << 29)
    try:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(written).result()
    finally:
        threading.stack_size(usual)


@pytest.mark.parametrize(
    ("kind", "depth"),
    [
        ("modules", 600),
        repeat("arrays", 20_000),
        *(repeat(kind, 600) for kind in NESTED if kind not in ("modules", "elements")),
        *(repeat(kind, 20_000) for kind in ("tuples", "locations")),  # MLIR takes minutes to write regions as deep
    ],
)
def test_deep_bytecode_is_refused(kind, depth):
    assert re.search("limit (is|of) 512", refusal(as_bytecode(NESTED[kind](depth))))


def test_what_nests_without_brackets_is_refused():
    assert "affine map" in refusal(main(attributes=f"attributes {{jax.a = affine_map<(d) -> ({'-' * 200_000}d)>}}"))
    assert "The limit is 100" in refusal(calls(2000))


@pytest.mark.parametrize("form", [str, repeat(as_bytecode)])
def test_a_part_that_is_repeated_a_billion_times_is_refused(form):
    text = aliases("#", "[]", "[@, @]", 40 if form is str else 24) + main(attributes="attributes {jax.a = #a24}")
    assert "repeats its parts too often" in refusal(form(text))


def test_nesting_up_to_the_limits_runs():
    quoted = main(f"// {'(' * 999}\n", f'attributes {{jax.a = "\\"{"[" * 999}"}}')
    for text in (calls(100), NESTED["locations"](500), NESTED["aliased locations"](250), quoted):
        assert evaluate(pm.from_stablehlo(text), f32(1.5), placement=alice) == 1.5
    assert evaluate(pm.from_stablehlo(branches(100)), f32(1.5), np.array(True), placement=alice) == 1.5
    assert "The limit is 100" in refusal(calls(101)) and "The limit is 100" in refusal(branches(101))


HUGE = 10**11
_VECTOR = "%v = s.broadcast_in_dim %x, dims = [] : ([[f32]]) -> [[2xf32]]\n"
_SUM = "({ ^bb0(%a: [[f32]], %b: [[f32]]): %s = s.add %a, %b : [[f32]]\ns.return %s : [[f32]] })"


@pytest.mark.parametrize(
    "body",
    [
        f"%0 = s.constant dense<1> : [[{HUGE}xi4]]",
        f"%0 = s.iota dim = 1 : [[0x{HUGE}xf32]]",
        "%0 = s.broadcast_in_dim %x, dims = [] : ([[f32]]) -> [[100000x100000xf32]]",
        f"{_VECTOR}%0 = s.pad %v, %x, low = [0], high = [0], interior = [{HUGE}] "
        f": ([[2xf32]], [[f32]]) -> [[{HUGE + 2}xf32]]",
        f"""{_VECTOR}%0 = "s.reduce_window"(%v, %x) {_SUM} {{window_dimensions = array<i64: {HUGE + 2}>,
        padding = dense<[ [0, {HUGE}] ]> : [[1x2xi64]]}} : ([[2xf32]], [[f32]]) -> [[1xf32]]""",
        f"""%v = s.broadcast_in_dim %x, dims = [] : ([[f32]]) -> [[1x1x2xf32]]
        %0 = s.convolution(%v, %v) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0],
        window = {{stride = [{HUGE}], lhs_dilate = [{HUGE}]}} {{batch_group_count = 1, feature_group_count = 1}}
        : ([[1x1x2xf32]], [[1x1x2xf32]]) -> [[1x1x1xf32]]""",
    ],
    ids=["constant", "empty", "broadcast", "pad", "window", "dilation"],
)
def test_a_huge_tensor_is_refused_with_the_limit(body):
    with pytest.raises(pm.ModelError, match=r"limit is (268,435,456|4,294,967,296) elements"):
        evaluate(pm.from_stablehlo(main(body)), f32(1.5), placement=alice)


def test_the_logits_of_a_batch_of_bert_are_within_the_limit():
    arguments = {"x0": np.broadcast_to(0.0, (32, 512, 768)), "x1": np.broadcast_to(0.0, (768, 30522))}
    program = pm.compile(on(rep, pm.from_jax(lambda x, w: x @ w * 0.5), [FIXED] * 2), arguments)
    assert (32, 512, 30522) in {node.type.shape for node in program.logical.nodes}


def test_too_many_axes_are_refused():
    assert "99 axes, and the limit is 32" in refusal(main(f"%0 = s.constant dense<1> : tensor<{'1x' * 99}i32>"))


_COMPOSITE = 's.composite "chlo.erf" %x {decomposition = @main, composite_attributes = {gain = 2}}'


@pytest.mark.parametrize(
    "text",
    [
        main("%0 = s.abs %x {gain = 2} : [[f32]]"),
        main("%0 = s.custom_call @Sharding(%x) {gain = 2} : ([[f32]]) -> [[f32]]"),
        main("%0 = s.custom_call @mhlo.erf(%x) {mhlo.attributes = {gain = 2}} : ([[f32]]) -> [[f32]]"),
        main(f"%0 = {_COMPOSITE} : ([[f32]]) -> [[f32]]"),
        main().replace("return %x", "return {gain = 2} %x"),
        main(attributes="attributes {gain = 2}"),
        main(arguments=", %y: [[f32]] {my.gain = 2}"),
        f"module attributes {{my.gain = 2}} {{ {main()} }}",
        main(arguments=', %y: tensor<2xf32, "gain">'),
    ],
    ids=["op", "annotation", "custom call", "composite", "return", "function", "argument", "module", "type"],
)
def test_an_unknown_attribute_is_refused_by_name(text):
    assert re.search("it is not known what the (attribute|encoding) .(my.)?gain", refusal(text))


def test_an_attribute_of_another_op_is_refused():
    assert "`dimension`" in refusal(main("%0 = s.abs %x {dimension = 0} : [[f32]]"))


def test_hints_for_a_backend_have_no_effect():
    hints = '{mhlo.sharding = "{replicated}", mhlo.frontend_attributes = {a = "b"}, xla_shape = "f32[]"}'
    text = main(f"%0 = s.negate %x {hints} : [[f32]]", 'attributes {tf.entry_function = {inputs = "x"}}')
    assert evaluate(pm.from_stablehlo(text.replace("return %x", "return %0")), f32(1.5), placement=alice) == -1.5
