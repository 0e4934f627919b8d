"""Which of a model's steps the client does, and whether the rest are supported.

The client encodes its own columns, and does all that comes before a forest, to round as the model does. For a private
model it does none of that which needs a learned value.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
from onnx import TensorProto, helper

from moose_py.frontends.onnx.client import ClientSide, Feed
from moose_py.frontends.onnx.fields import refuse
from moose_py.frontends.onnx.model import Model
from moose_py.frontends.onnx.partition.constants import encoder_values, holds_weights
from moose_py.frontends.onnx.partition.imputers import can_foresee, foreseen, special_values
from moose_py.frontends.onnx.partition.restrictions import (
    DETECTORS,
    ENCODERS,
    Barring,
    client_exceptions,
    parts_of_rows_with_gaps,
)
from moose_py.frontends.onnx.partition.thresholds import Rising
from moose_py.frontends.onnx.quantized.rules import REARRANGING
from moose_py.frontends.onnx.steps import ML, TREES, Step, following, needed_for, varying
from moose_py.frontends.onnx.support import unsupported
from moose_py.frontends.public import PublicValue

_LAYERS = ("Conv", "ConvInteger", "Einsum", "Gemm", "MatMul", "MatMulInteger", "Softmax")


class Split:
    def __init__(self, model: Model, private: bool) -> None:
        self.model, self.private, self.weights = model, private, dict(model.weights)
        self.rising: dict[str, Rising] = {}  # by the feed that a forest takes in place of its features
        self._gaps: set[str] = set()  # what the client computes of an imputer whose values are private
        self._special_forms = list(model.special_forms)
        self._categories: dict[str, int] = {}  # how many, of each index into an encoder's private values
        self._steps = needed_for(model.steps, (port.name for port in model.outputs))
        self._varying = varying(self._steps, (port.name for port in model.inputs))
        self._parts = parts_of_rows_with_gaps(self._steps, [port.name for port in model.inputs])
        # The rewrites rely on these and may remove the steps that earned them, so they are granted once.
        self._pardons: set[str] = set()
        if private:
            self._pardons = self._barring().pardons()
        if private and any(any(unsupported(step, False)) for step in self._steps):
            self._partition()  # the rewrites below run steps, and so come only after a refusal of any that cannot run
            self._check()
        for rewrite in (self._looking_up, self._moving_thresholds, self._imputing, self._filling) if private else ():
            barred, self._varying = self._barred(), varying(self._steps, (port.name for port in model.inputs))
            steps = [each for step in self._steps for each in rewrite(step, barred)]
            self._steps = needed_for(steps, (port.name for port in model.outputs))
        self._varying = varying(self._steps, (port.name for port in model.inputs))
        self._partition()
        self._check()

    @property
    def rounds_features(self) -> bool:
        """Whether a forest compares fixed-point values, which round otherwise than the model's floats."""
        coded = {feed.name for feed in self.client.feeds if feed.coded}
        return any(step.op in TREES and not coded.issuperset(step.inputs) for step in self.shared_steps)

    @property
    def exceptions(self) -> list[PublicValue]:
        """What the client's steps, and the choice among rewrites, make public of a private model."""
        return [*client_exceptions(self.client), *self._special_forms]

    def _barring(self) -> Barring:
        inputs = [port.name for port in self.model.inputs]
        return Barring(self._steps, self.weights, inputs, self._gaps | self._pardons)

    def _barred(self) -> set[str]:
        """What the client does not compute."""
        if self.private:
            return self._barring().barred
        forests = (name for step in self._steps if step.op in TREES for name in step.outputs)
        return following(self._steps, forests, lambda step: step.inputs)

    def _note_form(self, step: Step, fact: str) -> None:
        self._special_forms.append(PublicValue(step.label, "form", fact))

    def _client(self, feeds: Iterable[Feed]) -> ClientSide:
        feeds = list(feeds)
        steps = needed_for(self._steps, (feed.name for feed in feeds))
        weights = {name: self.weights[name] for step in steps for name in step.inputs if name in self.weights}
        model, codes = self.model, may_take_codes(self.model)
        return ClientSide(model.inputs, feeds, model.columns, steps, weights, model.opsets, may_take_codes=codes)

    def _since_client(self, step: Step, barred: set[str]) -> tuple[list[Step], set[str]]:
        """The steps that lead to `step` from what the client can compute, and all that it can."""
        own = varying(self._steps, (port.name for port in self.model.inputs)) - barred
        return needed_for([each for each in self._steps if own.isdisjoint(each.outputs)], step.inputs), own

    def _moving_thresholds(self, step: Step, barred: set[str]) -> Iterator[Step]:
        """Give a forest the client's own columns, for the features that are only scaled, imputed or looked up."""
        if step.op in TREES and step.inputs[0] in barred:
            before, own = self._since_client(step, barred)
            names = list(dict.fromkeys(name for each in before for name in each.inputs if name in own))
            known = all(each.is_plain and each.op not in TREES for each in needed_for(self._steps, step.inputs))
            rows = self._client(Feed(name, False) for name in names).blank(1) if known else None
            sources = dict(zip(names, rows or (), strict=False))
            categories = {name: self._categories[name] for name in names if name in self._categories}
            rising = Rising.of(before, self.model.opsets, self.weights, sources, categories) if sources else None
            if rising is None or rising.origins.min() < 0:
                self._note_form(step, "not every feature rises with one column")
            if rising:
                name, element = f"{step.outputs[0]}\0columns", helper.np_dtype_to_tensor_dtype(rising.dtype)
                for each, count in categories.items():
                    names.append(f"{name} {each} hot")
                    yield step.derived("OneHotEncoder", [each], names[-1], ML, cats_int64s=list(range(count)))
                for each in names:
                    yield step.derived("Flatten", [each], f"{name} {each} flat")
                    yield step.derived("Cast", [f"{name} {each} flat"], f"{name} {each}", to=element)
                yield step.derived("Concat", [f"{name} {each}" for each in names], name, axis=1)
                others = step.inputs if rising.origins.min() < 0 else ()
                self.rising[name], step = rising, step._replace(inputs=[name, *others])
        yield step

    def _looking_up(self, step: Step, barred: set[str]) -> Iterator[Step]:
        """An encoder with learned values, as an index that the client finds and a lookup on shares."""
        if step.op != "LabelEncoder" or not holds_weights(step) or step.inputs[0] in barred:
            yield step
            return
        [x], [y], given = step.inputs, step.outputs, step.attributes
        values = np.asarray(encoder_values(step), np.float32 if "values_floats" in given else None)
        stated = given.get("default_float", 0) if values.dtype.kind == "f" else given.get("default_int64", -1)
        default = given.get("default_tensor", stated)
        self.weights[f"{y}\0values"] = np.append(values, default).astype(values.dtype)
        self._categories[f"{y}\0index"] = len(values) + 1
        keys = {name: value for name, value in given.items() if name.startswith("keys")}
        positions = {"values_int64s": list(range(len(values))), "default_int64": len(values)}
        yield step.derived("LabelEncoder", [x], f"{y}\0index", ML, **keys, **positions)
        yield step.derived("Gather", [f"{y}\0values", f"{y}\0index"], y)

    def _imputing(self, step: Step, barred: set[str]) -> Iterator[Step]:
        """An imputer, as a mask that the client finds and a choice on shares."""
        if step.op != "Imputer":
            yield step
            return
        if step.inputs[0] in barred:
            before, own = self._since_client(step, barred)
            context = step, before, own, self.weights
            if special := special_values(before, self.weights):
                self._note_form(step, f"there are zeros or whole exponents in {special}")
            yield from foreseen(*context, self._gaps) if can_foresee(*context) else [step]
            return
        [x], [y], given = step.inputs, step.outputs, step.attributes
        kind, element = (
            ("float", TensorProto.FLOAT) if "imputed_value_floats" in given else ("int64", TensorProto.INT64)
        )
        self.weights[f"{y}\0values"] = np.array(given[f"imputed_value_{kind}s"], float)
        replaced = {f"replaced_value_{kind}": given.get(f"replaced_value_{kind}", 0.0 if kind == "float" else 0)}
        self._gaps.update(f"{y}\0{part}" for part in ("with 0", "with 1", "missing"))
        for fill in (0, 1):  # the two results differ just where a value is missing
            fills = {f"imputed_value_{kind}s": [float(fill) if kind == "float" else fill]}
            yield step.derived("Imputer", [x], f"{y}\0with {fill}", ML, **fills, **replaced)
        yield step.derived("Less", [f"{y}\0with 0", f"{y}\0with 1"], f"{y}\0missing")
        yield step.derived("Cast", [f"{y}\0values"], f"{y}\0fills", to=element)
        yield step.derived("Where", [f"{y}\0missing", f"{y}\0fills", f"{y}\0with 0"], y)

    def _filling(self, step: Step, barred: set[str]) -> Iterator[Step]:
        """A choice of stored values for those that the client finds to be NaN or infinite, which it shares as zeros."""
        if step.op == "Where" and step.outputs[0] in barred:
            (mask, fill, x), [y] = step.inputs, step.outputs
            is_own = x in self._varying and barred.isdisjoint([mask, x])
            if is_own and fill not in self._varying and mask in self._masks():
                self._gaps.update([f"{y}\0zero", f"{y}\0with 0"])
                yield step.derived("Constant", [], f"{y}\0nothing", value=np.zeros((), np.float32))
                yield step.derived("CastLike", [f"{y}\0nothing", x], f"{y}\0zero")
                yield step.derived("Where", [mask, f"{y}\0zero", x], f"{y}\0with 0")
                step = step.derived("Where", [mask, fill, f"{y}\0with 0"], y)
        yield step

    def _deep(self) -> set[str]:
        """What follows the first layer."""
        layers = (step.outputs[0] for step in self._steps if step.op in _LAYERS)
        return following(self._steps, layers, lambda step: step.inputs)

    def _masks(self) -> set[str]:
        """The tests for NaN and infinity that are the client's."""
        return {step.outputs[0] for step in self._steps if step.op in DETECTORS} - self._deep()

    def _partition(self) -> None:
        inputs, own = {port.name for port in self.model.inputs}, self._varying - self._barred()
        rearranged = following(self._steps, inputs, lambda step: step.inputs[:1] if step.op in REARRANGING else ())
        wanted = self._gaps | self._parts | {step.inputs[0] for step in self._steps if step.op in TREES}
        deep, masks = self._deep(), self._masks()
        for step in self._steps:
            fills = step.op == "Where" and step.inputs[0] in masks and deep.isdisjoint(step.outputs)
            detects = fills or not masks.isdisjoint(step.outputs)
            halves = step.op == "Cast" and step.attributes["to"] == TensorProto.FLOAT16
            rounds = (step.op == "QuantizeLinear" or halves) and step.inputs[0] in rearranged
            wanted.update(step.outputs if step.op in ENCODERS or detects or rounds else ())
        clear = {*inputs, *(name for step in needed_for(self._steps, wanted & own) for name in step.outputs)} & own
        self.shared_steps = [step for step in self._steps if clear.isdisjoint(step.outputs)]
        uses = [Feed(name, step.op in TREES) for step in self.shared_steps for name in step.inputs]
        uses += [Feed(port.name, False) for port in self.model.outputs]
        self.client = self._client(dict.fromkeys(feed for feed in uses if feed.name in clear))

    def _check(self) -> None:
        model, shared = self.model, {feed.name for feed in self.client.feeds}
        problems = [
            f"input {port.name!r}, which is not a tensor of numbers"
            for port in model.inputs
            if port.dtype is None or port.dtype.kind not in ("biuf" if port.name in shared else "biufO")
        ]
        if any(Feed(name, True) not in self.client.feeds for name in self.rising):
            problems.append("a forest whose thresholds were moved to columns that its client does not compute")
        if not model.inputs or not model.outputs:
            problems.append("a graph without inputs or without outputs")
        on_shares = {id(step) for step in self.shared_steps if not self._varying.isdisjoint(step.outputs)}
        used = {*(port.name for port in model.outputs), *(name for step in self._steps for name in step.inputs)} - {""}
        barring = self._barring() if self.private else None
        for step in self._steps:
            found = list(unsupported(step, id(step) in on_shares, used))
            suits_client = found and not any(unsupported(step, False, used))
            if barring and suits_client and (cause := barring.cause_before(step)):
                reason = f"which only a client can run, and for which it would need {cause} of a private model"
                found = [f"{each} ({reason})" for each in found]
            problems += found
        refuse(model.name, problems)


def _has_hit_rates(step: Step) -> bool:
    return any(attribute.name.startswith("nodes_hitrates") for attribute in step.node.attribute)


def may_take_codes(model: Model) -> bool:
    """Return whether a forest may have seen the codes of a pandas `Categorical`, as LightGBM's and XGBoost's do.

    Only scikit-learn's forests are known to see its values. skl2onnx names those by their op, unlike LightGBM's, and
    gives them hit rates, unlike XGBoost's.
    """
    forests = [step for step in model.steps if step.op in TREES]
    if model.producer == "skl2onnx":
        return not all(step.op in step.node.name and _has_hit_rates(step) for step in forests)
    return bool(forests) and model.producer != "moose-py"
