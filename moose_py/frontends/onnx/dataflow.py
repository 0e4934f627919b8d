"""Which steps and values follow from which."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from moose_py.frontends.onnx.reading import Step

SHAPE_READERS = ("Shape", "Size")
TREES = ("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor")


def following(steps: Sequence[Step], names: Iterable[str], reads: Callable[[Step], Sequence[str]]) -> set[str]:
    """`names`, and all that is computed from them through the inputs that `reads` gives for each step."""
    found = set(names)
    for step in steps:
        found.update(() if found.isdisjoint(reads(step)) else step.outputs)
    return found - {""}


def varying(steps: Sequence[Step], inputs: Iterable[str]) -> set[str]:
    """What depends on the values of the inputs, and not just on their shapes."""
    return following(steps, inputs, lambda step: () if step.op in SHAPE_READERS else step.inputs)


def needed_for(steps: Sequence[Step], names: Iterable[str]) -> list[Step]:
    wanted, found = set(names), []
    for step in reversed(steps):
        if not wanted.isdisjoint(step.outputs):
            found.append(step)
            wanted.update(filter(None, step.inputs))
    return found[::-1]
