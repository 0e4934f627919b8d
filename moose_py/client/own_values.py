"""The checks that a run would make of the caller's own values, made in the caller's process.

A host checks a value while it is in the clear, such as that it fits a fixed dtype before it is shared. Where that
value follows from constants and from what the caller holds, the caller can take the same instructions by itself,
whichever host they belong to. It sends nothing, and so learns nothing of anyone else's data.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from moose_py.artifacts.program import Program
from moose_runtime.context import RunContext
from moose_runtime.effects import stored_value
from moose_runtime.errors import MooseError
from moose_runtime.executor import Executor
from moose_runtime.graph import EFFECTS, Instruction, PhysicalGraph
from moose_runtime.storage import MemoryStorage, Storage
from moose_runtime.values import Array

_FRESH_KEY = "random.key"  # on which every share and mask depends

Place = tuple[str, int]  # a host, and a position in its graph


class _PlacedInstruction(NamedTuple):
    place: Place
    instruction: Instruction
    inputs: tuple[Place, ...]


def _senders(graphs: Mapping[str, PhysicalGraph]) -> dict[Place, Place]:
    """Return, for each `receive`, the place of the value that is sent to it."""
    sent: dict[tuple[str, str], list[Place]] = {}
    received: dict[tuple[str, str], list[Place]] = {}
    for host, graph in graphs.items():
        for position, step in enumerate(graph.instructions):
            if step.kernel == "send":
                sent.setdefault((host, step.attributes["peer"]), []).extend((host, index) for index in step.inputs)
            elif step.kernel == "receive":
                received.setdefault((step.attributes["peer"], host), []).append((host, position))
    return {place: source for link in received for place, source in zip(received[link], sent[link], strict=True)}


def _steps_from(graphs: Mapping[str, PhysicalGraph], given: Mapping[Place, Array]) -> list[_PlacedInstruction]:
    """List the instructions of all hosts that need only the given values and constants, each after its inputs."""
    senders, steps, sources = _senders(graphs), list[_PlacedInstruction](), dict[Place, Place]()
    count = -1
    while len(sources) > count:  # another pass follows the values that have reached an earlier host
        count = len(sources)
        for host, graph in graphs.items():
            for position, step in enumerate(graph.instructions):
                if (place := (host, position)) in sources:
                    continue
                is_computed = step.kernel not in EFFECTS and step.kernel != _FRESH_KEY
                if place in senders and senders[place] in sources:
                    sources[place] = sources[senders[place]]
                elif place in given or (is_computed and all((host, index) in sources for index in step.inputs)):
                    sources[place] = place
                    steps.append(_PlacedInstruction(place, step, tuple(sources[host, index] for index in step.inputs)))
    return steps


def _dependents(steps: Sequence[_PlacedInstruction], first: set[Place]) -> set[Place]:
    """Return these places, and those of the steps that depend on them."""
    found = set(first)
    for step in steps:
        if not found.isdisjoint(step.inputs):
            found.add(step.place)
    return found


def _needed_for(steps: Sequence[_PlacedInstruction], wanted: set[Place]) -> list[_PlacedInstruction]:
    needed = set(wanted)
    for step in reversed(steps):
        if step.place in needed:
            needed.update(step.inputs)
    return [step for step in steps if step.place in needed]


def _run(steps: Sequence[_PlacedInstruction], given: Mapping[Place, Array]) -> None:
    """Run the steps as one graph. The `origin` of an error is the position of its step."""
    positions = {step.place: position for position, step in enumerate(steps)}
    instructions, arguments = [], {}
    for position, (place, instruction, inputs) in enumerate(steps):
        if place in given:
            arguments[str(position)] = given[place]
            instruction = instruction._replace(kernel="argument", attributes={"name": str(position)})
        instructions.append(instruction._replace(inputs=tuple(positions[each] for each in inputs), origin=position))
    Executor(PhysicalGraph("", tuple(instructions))).run(RunContext(MemoryStorage(), arguments))


def own_value_faults(
    program: Program, arguments: Mapping[str, Array], own_storage: Callable[[str], Storage | None]
) -> Iterator[MooseError]:
    """Yield the error of each instruction that fails on these arguments, or on what this process has stored.

    `own_storage` gives a host's storage if it is this process's. What depends on an argument that is left out, or on a
    failed instruction, is not computed.
    """
    given: dict[Place, Array] = {}
    for host, graph in program.graphs.items():
        storage = own_storage(host)
        for position, step in enumerate(graph.instructions):
            if step.kernel == "argument" and step.attributes["name"] in arguments:
                given[host, position] = arguments[step.attributes["name"]]
            elif step.kernel == "load" and storage is not None:
                try:
                    given[host, position] = stored_value(storage, step.layout, **step.attributes)
                except MooseError as error:
                    error.party, error.origin = host, step.origin
                    yield error
    steps = _steps_from(program.graphs, given) if given else []
    steps = _needed_for(steps, _dependents(steps, set(given)))
    while steps:
        try:
            _run(steps, given)
            return
        except MooseError as error:
            if error.origin is None:
                raise
            failed = steps[error.origin]
            error.party, error.origin = failed.place[0], failed.instruction.origin
            yield error
            left_out = _dependents(steps, {failed.place})
            steps = [step for step in steps if step.place not in left_out]
