"""An imputer that follows private weights, as in a power transform.

Shares hold no NaN, so the client foresees from its own values where the imputer would meet one. In this module,
`before` lists the steps that lead to the imputer from the values that the client can compute, which are its `own`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import numpy as np
from onnx import TensorProto

from moose_py.frontends.onnx.steps import Step
from moose_runtime.values import Array


def _passes_nan(step: Step, own: Collection[str], weights: dict[str, Array]) -> bool:
    """Return whether a step gives NaN just where an operand is NaN, or the client's base of a power is negative."""
    if step.op == "Pow":  # every exponent must be a weight with a fraction
        return step.inputs[0] in own and bool(np.all(weights.get(step.inputs[1], 0) % 1))
    if step.op == "Imputer":
        return bool(np.isinf(step.replaced_value))
    if step.op == "Div":  # every divisor must be a weight other than zero
        return bool(np.all(weights.get(step.inputs[1], 0)))
    return step.op in ("Add", "Mul", "Neg", "Scaler", "Sub")


def _probe(source: str, readers: Sequence[Step], weights: dict[str, Array]) -> tuple[str, list[str]]:
    """Return an op without weights, and its inputs, that gives NaN wherever the steps that read `source` would.

    A square root does so for a negative base, as a fractional power does. x - x does so for infinity, as x * 0 does.
    """
    if any(step.op == "Pow" for step in readers):
        return "Sqrt", [source]
    if any(step.op == "Mul" and not np.any(weights.get(step.inputs[1], 1)) for step in readers):
        return "Sub", [source, source]
    return "Identity", [source]


def steps_with_special_weights(before: Sequence[Step], weights: dict[str, Array]) -> str:
    """Name the steps whose weights have values for which this module writes other steps than usual."""

    def is_special(step: Step) -> bool:
        if step.op not in ("Div", "Mul", "Pow") or step.inputs[1] not in weights:
            return False
        operand = weights[step.inputs[1]]
        return not np.all(operand % 1 if step.op == "Pow" else operand)

    return ", ".join(step.label for step in before if is_special(step))


def can_foresee(imputer: Step, before: Sequence[Step], own: Collection[str], weights: dict[str, Array]) -> bool:
    """Return whether the client can tell where the imputer will meet a NaN, without knowing a weight."""
    varies = any(name in own for step in before for name in step.inputs)
    return bool(np.isnan(imputer.replaced_value) and varies and all(_passes_nan(step, own, weights) for step in before))


def foresee(
    imputer: Step, before: Sequence[Step], own: Collection[str], weights: dict[str, Array], clients: set[str]
) -> Iterator[Step]:
    """Yield the steps that replace the imputer, and add the values that the client must compute to `clients`.

    The client puts ones where a NaN would come, and shares a mask of those places. A copy of `before` runs on those
    values, and the mask then chooses the imputer's values on shares.
    """
    [y], mask = imputer.outputs, ""
    sources = list(dict.fromkeys(name for step in before for name in step.inputs if name in own))
    names = {name: f"{name}\0for {y}" for name in (*sources, *(step.outputs[0] for step in before))}
    for source in sources:  # `mask` names the OR of the NaNs that the sources so far would give
        readers, name = [step for step in before if source in step.inputs], names[source]
        yield imputer.derived(*_probe(source, readers, weights), f"{name} probe")
        yield imputer.derived("IsNaN", [f"{name} probe"], f"{name} gap")
        yield imputer.derived("Or", [mask or f"{name} gap", f"{name} gap"], f"{name} gaps")
        mask = f"{name} gaps"
    yield imputer.derived("Cast", [mask], f"{y}\0ones", to=TensorProto.FLOAT)  # which is 1 wherever it is chosen
    for source in sources:
        yield imputer.derived("Where", [mask, f"{y}\0ones", source], names[source])
    clients.update([mask, *map(names.__getitem__, sources)])
    for step in before:
        inputs = [names.get(name, name) for name in step.inputs]
        yield step.derived(step.op, inputs, names[step.outputs[0]], step.key[0], **step.attributes)
    weights[f"{y}\0fills"] = np.array(imputer.attributes["imputed_value_floats"], np.float32)
    yield imputer.derived("Where", [mask, f"{y}\0fills", names[imputer.inputs[0]]], y)
