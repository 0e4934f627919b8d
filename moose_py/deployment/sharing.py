"""How a deploy hands a model's weights to the workers, as stored shares."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from moose_py.artifacts.program import compile_program
from moose_py.client.runtime import CLIENT, Runtime
from moose_py.deployment.plans import Weight
from moose_py.dsl.boundary import parameter, save
from moose_py.dsl.computation import Computation

_WEIGHTS_AT_ONCE = 1 << 22


def _groups(weights: Mapping[str, Weight]) -> Iterator[dict[str, Weight]]:
    group, size = dict[str, Weight](), 0
    for key, weight in weights.items():
        group[key], size = weight, size + weight.array.size
        if size >= _WEIGHTS_AT_ONCE:
            yield group
            group, size = {}, 0
    if group:
        yield group


def _sharing(weights: Mapping[str, Weight]) -> Computation:
    def share() -> None:
        for key, (array, dtype, placement) in weights.items():
            with placement:
                save(key, parameter(array, dtype))

    return Computation(share)


def share_weights(weights: Mapping[str, Weight], lanes: Sequence[Runtime]) -> None:
    """Give each lane shares of its own."""
    for sharing in map(_sharing, _groups(weights)):
        for lane in lanes:
            # A deployer may store any weights that it likes, so no guard would keep it from anything.
            graph = sharing.trace((), caller=lane.local or CLIENT)
            lane.run(compile_program(graph, lane.target, guard_outsiders=False))
