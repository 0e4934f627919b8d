"""What the importer makes of the parts of a file: each is read, has no effect, or is refused by name."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import moose_py as pm
from moose_py.artifacts.manifest import ModelManifest
from moose_py.deployment.plans import plan
from moose_py.frontends.onnx import fields, support
from moose_py.ir import proto
from moose_py.predictors import from_onnx
from tests.frontends.onnx.onnx_cases import floats, ints, stumps
from tests.placements import alice, evaluate
from tests.predictors.oracle import assert_agrees, parsed, plaintext
from tests.repeats import only, repeat

X = floats([1, 2], [-3, 0.5])
PORTS = "(float[N, 2] x) => (float[N, 2] y)"


def layer():
    return parsed(PORTS, "y = Gemm(x, w)", w=floats([1, 2], [3, 4]))


def at_opset(model, opset):
    model.opset_import[0].version = opset
    return model


def sparse(name, values, indices, shape):
    return helper.make_sparse_tensor(numpy_helper.from_array(values, name), numpy_helper.from_array(indices), shape)


def test_a_view_by_the_batch_size_at_an_old_opset():
    body = "s = Shape(x) n = Gather(s, z) u = Unsqueeze<axes = [0]>(n) t = Concat<axis = 0>(u, m) y = Reshape(x, t)"
    model = at_opset(parsed(PORTS, body, z=np.int64(0), m=ints(-1)), 11)
    assert_agrees(from_onnx(model).predict(X), plaintext(model, X))


def test_a_clients_steps_keep_their_opset_in_a_manifest():
    body = "p = Softmax(x) f = Flatten(p) y = ai.onnx.ml.Imputer<imputed_value_floats = [0.0]>(f)"
    model, x = at_opset(parsed("(float[N, 2, 2] x) => (float[N, 4] y)", body), 11), X[None]
    manifest = ModelManifest.from_bytes(ModelManifest(from_onnx(model).interface, {1: ""}, False, True).encoded)
    np.testing.assert_allclose(manifest.interface.feeds({"x": x})[0], plaintext(model, x)["y"], 1e-6)


def test_an_opset_that_nobody_checked_is_refused():
    with pytest.raises(pm.ModelError, match="opset 99, newer than 29"):
        from_onnx(at_opset(layer(), 99))
    model = parsed(PORTS, "y = ai.onnx.ml.Binarizer(x)")
    model.opset_import[1].version = 9
    with pytest.raises(pm.ModelError, match=r"opset 9 of ai\.onnx\.ml, newer than 5"):
        from_onnx(model)


def test_a_newer_opset_is_taken_only_for_ops_that_it_left_unchanged(monkeypatch):
    monkeypatch.setitem(support.NEWEST_OPSETS, "", 12)
    assert from_onnx(parsed(PORTS, "y = Round(x)")).predict(X)["y"].tolist() == np.round(X).tolist()
    with pytest.raises(pm.ModelError, match="Softmax of opset 17, which changed after 12"):
        from_onnx(parsed(PORTS, "y = Softmax(x)"))


@pytest.mark.parametrize("private", [False, True])
def test_sparse_initializers(private):
    model = parsed(PORTS, "y = Gemm(x, w, b)")
    model.graph.sparse_initializer.extend(
        [sparse("w", floats(2, 3), ints([0, 1], [1, 0]), [2, 2]), sparse("b", floats(100), ints(1), [2])]
    )
    assert_agrees(from_onnx(model, private=private).predict(X), plaintext(model, X))


def test_a_private_models_sparse_constant_stays_from_the_client():
    model = parsed(PORTS, "s = Add(x, w) y = ai.onnx.ml.Imputer<imputed_value_floats = [1.0]>(s)")
    model.graph.node.insert(
        0, helper.make_node("Constant", [], ["w"], sparse_value=sparse("", floats(7), ints(1), [2]))
    )
    predictor = from_onnx(model, private=True)
    assert not predictor.interface.client.steps
    assert_agrees(predictor.predict(X), plaintext(model, X))


def test_external_data(tmp_path):
    model, path = layer(), tmp_path / "model.onnx"
    onnx.save(layer(), path, save_as_external_data=True, size_threshold=0)
    assert_agrees(from_onnx(path).predict(X), plaintext(model, X))
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data.add(key="compression", value="zstd")
    path.write_bytes(model.SerializeToString())
    with pytest.raises(pm.ModelError, match="the key 'compression' of external data"):
        from_onnx(path)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda m: setattr(m.graph.initializer[0].segment, "end", 2), "TensorProto.segment"),
        (lambda m: setattr(m.graph.node[0], "overload", "other"), "NodeProto.overload"),
        (lambda m: m.graph.node[0].attribute.add(name="alpha", type=1, ref_attr_name="a"), "ref_attr_name"),
        (lambda m: m.graph.input[0].type.sparse_tensor_type.SetInParent(), "TypeProto.sparse_tensor_type"),
        (lambda m: m.graph.node[0].MergeFromString(b"\xa0\x06\x01"), "field number 100 of NodeProto"),
        (
            lambda m: m.graph.node[0].attribute.append(helper.make_attribute("__fused", 1)),
            "Gemm with attribute __fused",
        ),
        (lambda m: m.functions.add(name="Gemm"), "the function Gemm"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_is_not_understood_is_refused_by_name(change, name):
    change(model := layer())
    with pytest.raises(pm.ModelError, match=name):
        from_onnx(model)


def test_what_has_no_effect_is_taken():
    model = layer()
    model.doc_string = model.graph.node[0].doc_string = "A layer."
    model.metadata_props.add(key="author", value="Ada")
    model.graph.quantization_annotation.add(tensor_name="w")
    model.training_info.add()
    model.graph.node.append(helper.make_node("Det", ["x"], ["unused"]))
    assert_agrees(from_onnx(model).predict(X), plaintext(layer(), X))


def test_the_table_of_fields_names_fields_of_onnx():
    pending, seen = [onnx.ModelProto.DESCRIPTOR], set()
    while pending:
        seen.add((kind := pending.pop()).name)
        known = fields.FIELDS[kind.name]
        assert set(known.read.split()) <= set(kind.fields_by_name)
        nested = (kind.fields_by_name[name].message_type for name in known.read.split())
        pending += [each for each in nested if each and each.name not in seen]
    assert seen == set(fields.FIELDS)


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ('c = MaxPool<kernel_shape = [1], auto_pad = "SAME">(w) y = Add(x, c)', "MaxPool with auto_pad = 'SAME'"),
        ("c = LpPool<kernel_shape = [1], ceil_mode = 1>(w) y = Add(x, c)", "LpPool with attribute ceil_mode"),
        ("c = Split<num_outputs = 99999999999>(w) y = Add(x, c)", "num_outputs = 99999999999, which is limited"),
        ("c = RandomNormalLike(w) y = Add(x, c)", "RandomNormalLike"),
        ("d, mask = Dropout(x) y = Where(mask, d, x)", "Dropout with its second output 'mask' in use"),
        ("y = com.microsoft.QGemm<beta = 2.0>(x, w, w, w, w, w)", "QGemm with attribute beta"),
        ("y = com.microsoft.QLinearSigmoid(x, w, w, w, w, w)", "QLinearSigmoid with 6 inputs"),
    ],
)
def test_parts_of_a_node_are_refused_by_name(body, name):
    model = at_opset(parsed(PORTS, body, w=np.ones((1, 1, 2), np.float32)), 18)
    model.opset_import.add(domain="com.microsoft", version=1)
    with pytest.raises(pm.ModelError, match=name):
        from_onnx(model)


def test_a_dropout_may_name_a_mask_that_nothing_uses():
    model = at_opset(parsed(PORTS, "r = Relu(x) y, mask = Dropout<ratio = 0.5>(r)"), 9)
    assert_agrees(from_onnx(model).predict(X), plaintext(model, X))


HALVED = "n = Neg(x) h = Cast<to = 10>(n) y = Cast<to = 1>(h)"


@pytest.mark.parametrize("dtype", [None, repeat(pm.fixed(13, 24)), repeat(pm.fixed(64, 31))])
def test_a_cast_to_float16_on_shares(dtype):
    x = floats([2049, 2051], [-1 / 3, 1e-6])
    assert from_onnx(parsed(PORTS, HALVED), dtype).predict(x)["y"].tolist() == (-x).astype(np.float16).tolist()


def test_a_cast_to_float16_inside_a_computation_on_a_host():
    x = np.array([[2049, -7e4], [-1 / 3, 0]])
    y = evaluate(from_onnx(parsed(PORTS, HALVED)), x, dtype=pm.float64, placement=alice)
    assert y.tolist() == [[-2048, np.inf], [float(np.float16(1 / 3)), 0]]


def test_a_value_too_large_for_float16_is_refused():
    predictor = from_onnx(parsed(PORTS, HALVED))
    with pytest.raises(pm.MooseError, match="too large for float16"):
        predictor.predict(X * 1e5)


def test_of_two_classes_with_scores_the_higher_wins():
    """onnxruntime gives the second class wherever its score is positive, against the standard."""
    forest = stumps("class", {0: 0.75, 1: 0.25}, {0: 0.25, 1: 0.75})
    del forest["outputs"]
    model = parsed("(float[N, 2] x) => (int64[N] label, float[N, 2] y)", "")
    model.graph.node.append(
        helper.make_node("TreeEnsembleClassifier", ["x"], ["label", "y"], classlabels_int64s=[4, 5], **forest)
    )
    assert from_onnx(model).predict(X)["label"].tolist() == [5, 4]


def nested_ifs(depth):
    model = parsed(PORTS, "", flag=np.array(True))
    graph = model.graph
    for _ in range(depth):
        node = graph.node.add(op_type="If", input=["flag"], output=["y"])
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
    return model


def test_deep_subgraphs():
    with pytest.raises(pm.ModelError, match="nested deeper than the limit of 64"):
        from_onnx(nested_ifs(20_000))
    with pytest.raises(pm.ModelError, match="nested too deeply"):
        from_onnx(nested_ifs(50).SerializeToString())


def test_functions_that_call_each_other_without_end():
    model = parsed(PORTS, "y = local.f0(x)")
    for number in range(500):
        call = helper.make_node(f"f{(number + 1) % 500}", ["x"], ["y"], domain="local")
        model.functions.add(domain="local", name=f"f{number}", input=["x"], output=["y"], node=[call, call])
    with pytest.raises(pm.ModelError, match="the function f0"):
        from_onnx(model)


def huge_models():
    """Each asks for a gigabyte or far more, in a few bytes."""
    many, one = 10**6, np.float32(1)
    bodies = {
        "ConstantOfShape(n)": {"n": ints(many, many)},
        "Expand(w, n)": {"w": one, "n": ints(2**62, 2**62)},
        "Expand(x, n)": {"n": ints(many, 1000, 1, 1)},
        "Tile(w, n)": {"w": floats(1, 2, 3, 4), "n": ints(2**62)},
        "Tile(x, n)": {"n": ints(many, 1000)},
        "Range(a, b, c)": {"a": one, "b": np.float32(1e12), "c": one},
        "Pad(w, n)": {"w": X, "n": ints(many, many, 0, 0)},
        "Pad(x, n)": {"n": ints(many, 1000, 0, 0)},
        "OneHot(i, n, w)": {"i": ints(1), "n": np.int64(10**12), "w": floats(0, 1)},
        "Add(a, b)": {"a": np.ones((30_000, 1), "f"), "b": np.ones(30_000, "f")},
        'Resize(w, "", s)': {"w": X, "s": floats(many, many)},
        "Conv<pads = [1000000000, 0]>(w, w)": {"w": X[None]},
        "MaxPool<kernel_shape = [2], pads = [10000000000, 0], strides = [10000000000]>(w)": {"w": X[None]},
    }
    for body, weights in bodies.items():
        yield parsed(PORTS, f"big = {body} m = ReduceMax(big) y = Add(x, m)", **weights)
    yield parsed("(float[N, 1000000, 1000000] x) => (float[N] y)", "y = Relu(x)")
    model = parsed(PORTS, "y = Relu(x)")
    model.graph.sparse_initializer.append(sparse("w", floats(1), ints(0), [many, many]))
    yield model
    forest = {name: value for name, value in stumps("target", {0: 1.0}, {0: 2.0}).items() if name != "outputs"}
    model = parsed(PORTS, "")
    model.graph.node.append(helper.make_node("TreeEnsembleRegressor", ["x"], ["y"], n_targets=10**12, **forest))
    yield model


UNDER_A_CAP = """
import pathlib, resource, sys
import numpy as np
import moose_py as pm
from moose_py.predictors import from_onnx

held = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (held + 2**30, held + 2**30))
for path in sys.argv[1:]:
    try:
        print(from_onnx(path).predict(np.ones((2, 2))))
    except pm.MooseError as error:
        print(*str(error).split())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="The cap on memory is Linux's.")
def test_huge_tensors_are_refused_under_a_cap_on_memory(tmp_path):
    paths = []
    for number, model in enumerate(huge_models()):
        paths.append(tmp_path / f"{number}.onnx")
        onnx.save(model, paths[-1])
    done = subprocess.run([sys.executable, "-c", UNDER_A_CAP, *paths], capture_output=True, text=True, timeout=120)
    lines = done.stdout.splitlines()
    assert len(lines) == len(paths), done.stderr
    assert [line for line in lines if "limited to 268,435,456" not in line and "at most 2^" not in line] == []


def test_many_large_constants_are_refused(monkeypatch):
    monkeypatch.setattr("moose_py.frontends.onnx.limits.MOST_COMPUTED", 1000)
    body = "a = ConstantOfShape(n) b = Neg(a) c = Neg(b) m = ReduceMax(c) y = Add(x, m)"
    with pytest.raises(pm.ModelError, match="limit of 1,008 elements"):
        from_onnx(parsed(PORTS, body, n=ints(400))).predict(X)


@pytest.mark.parametrize("stride", only([23, 1], 23))
def test_a_damaged_file_gives_a_prediction_or_an_error_of_ours(stride):
    body = """
        i = ai.onnx.ml.Imputer<imputed_value_floats = [1.0]>(x) t = Transpose<perm = [1, 0]>(w)
        g = Gemm<alpha = 2.0>(i, t) s = Shape(g) r = Reshape(g, s) y = Concat<axis = 1>(r)
    """
    data, refused = parsed(PORTS, body, w=X).SerializeToString(), 0
    for position in range(0, len(data), stride):
        for change in (1, 0x20, 0x80):
            damaged = data[:position] + bytes([data[position] ^ change]) + data[position + 1 :]
            try:
                assert from_onnx(damaged).predict(X)
            except pm.MooseError:
                refused += 1
        with pytest.raises(pm.ModelError):
            from_onnx(data[:position])
    assert refused > len(data) // stride


@pytest.mark.parametrize("name", ["model.json", "model.UBJ"])
def test_a_file_that_is_named_as_xgboosts_is_judged_as_one_unless_it_is_onnx(name, tmp_path):
    for content in (b"", b"<!DOCTYPE html>\n<html></html>"):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(pm.ModelError, match="XGBoost model cannot be read: its JSON is broken at line 1"):
            from_onnx(tmp_path / name)
    (tmp_path / name).write_bytes(layer().SerializeToString())
    assert_agrees(from_onnx(tmp_path / name).predict(X), plaintext(layer(), X))


@pytest.mark.parametrize("real", ["CastLike(w, x)", "ai.onnx.ml.Scaler<offset = [0.0], scale = [0.5]>(w)"])
def test_integer_weights_that_a_node_makes_real_stay_out_of_a_private_graph(real):
    w = np.int32([[123, -45], [67, 89]])
    model = parsed(PORTS, f"r = {real} y = MatMul(x, r)", w=w)
    predictor = from_onnx(model, private=True)
    assert_agrees(predictor.predict(X), plaintext(model, X))
    planned = plan(predictor, ("alice", "bob", "carole"), True, None, [1])
    assert w.tobytes() not in proto.to_bytes(planned.graphs[1], locations=False)
    assert any(np.array_equal(weight.array, w) for weight in planned.weights.values())


@pytest.mark.parametrize(
    "adding",
    [
        "a = Add(x, w)",
        "v = Identity(w) a = Add(x, v)",
        "v = Cast<to = 7>(w) u = Neg(v) a = Sub(x, u)",
        f"v = Constant<value = int64[12] {{{', '.join(map(str, range(1000, 1012)))}}}>() a = Add(x, v)",
    ],
)
def test_a_vector_of_integer_weights_is_not_given_to_the_client(adding):
    w, signature = np.arange(1000, 1012), "(int64[N, 12] x) => (float[N, 12, 2] y)"
    model = parsed(signature, f"{adding} y = ai.onnx.ml.OneHotEncoder<cats_int64s = [1001, 1002]>(a)", w=w)
    predictor, x = from_onnx(model, private=True), np.ones((1, 12), np.int64)
    assert not predictor.interface.client.weights and not predictor.interface.client.steps
    assert_agrees(predictor.predict(x), plaintext(model, x))
