"""A physical graph is a straight line of instructions for one party. This module defines it and its protobuf form."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from moose_runtime.encoding import check_encodable, has_more_fields
from moose_runtime.errors import ProgramError
from moose_runtime.protos import physical_pb2
from moose_runtime.values import DTYPES, Array, Attributes, Layout, read_attributes, write_attributes

MOST_INSTRUCTIONS = 1 << 22

NOTHING = Layout("uint8", (0,))  # the result of an instruction that only has an effect


class Instruction(NamedTuple):
    """A call of one kernel or effect, which computes one array from the results of earlier instructions."""

    kernel: str
    inputs: tuple[int, ...]  # positions in the graph
    attributes: Attributes
    layout: Layout  # of its result
    origin: int  # the number of the logical node that it comes from, by which an error finds its source line


def as_stated(result: Any, step: Instruction) -> Array:
    """Return a kernel's result as an array, or raise `ProgramError` if it lacks the layout that `step` states."""
    value = np.asarray(result)
    if value.shape != step.layout.shape or value.dtype != DTYPES[step.layout.dtype]:
        raise ProgramError(f"`{step.kernel}` did not give the {step.layout} that the graph states.")
    return value


class Boundary(NamedTuple):
    """The arguments that one host takes and the outputs that it gives, by name, in the order in which they travel."""

    arguments: dict[str, Layout]
    outputs: dict[str, Layout]


@dataclass(frozen=True)
class PhysicalGraph:
    """The part of a program that one host runs."""

    host: str
    instructions: tuple[Instruction, ...]

    def layouts(self, kernel: str) -> dict[str, Layout]:
        """Return the layout of each "argument" or each "output" by name, in the order in which they travel."""
        return {step.attributes["name"]: step.layout for step in self.instructions if step.kernel == kernel}

    def peers(self, kernel: str) -> set[str]:
        """Return the hosts that this one will "send" to, or "receive" from."""
        return {step.attributes["peer"] for step in self.instructions if step.kernel == kernel}

    def __str__(self) -> str:
        lines = [f"host {self.host}"]
        for position, step in enumerate(self.instructions):
            words = [f"%{index}" for index in step.inputs]
            words += [f"{name}={value!r}" for name, value in step.attributes.items() if name != "value"]
            lines.append(f"%{position} = {step.kernel}({', '.join(words)}) : {step.layout}")
        return "\n".join(lines)

    def to_bytes(self) -> bytes:
        """Encode the graph. Equal graphs give equal bytes, which a program's digest relies on."""
        check_encodable(step.attributes for step in self.instructions)
        graph = physical_pb2.PhysicalGraph(host=self.host)
        for step in self.instructions:
            message = graph.instructions.add(
                kernel=step.kernel, inputs=step.inputs, layout=step.layout.to_proto(), origin=step.origin
            )
            write_attributes(step.attributes, message.attributes)
        return graph.SerializeToString(deterministic=True)

    @classmethod
    def from_bytes(cls, data: bytes) -> PhysicalGraph:
        """Decode a graph, or raise `ProgramError`. Its kernels and attributes are unchecked until `check_layouts`."""
        if has_more_fields(data, MOST_INSTRUCTIONS + 1):  # the host's name is one more field
            raise ProgramError(f"The physical graph has more than the limit of {MOST_INSTRUCTIONS:,} instructions.")
        try:
            graph = physical_pb2.PhysicalGraph.FromString(data)
        except DecodeError:
            raise ProgramError("The physical graph is not valid protobuf, or nests it over 100 deep.") from None
        steps = []
        for position, message in enumerate(graph.instructions):
            if any(index >= position for index in message.inputs):
                raise ProgramError(f"Instruction {position} uses a value that is not yet computed.")
            attributes, layout = read_attributes(message.attributes), Layout.from_proto(message.layout)
            steps.append(Instruction(message.kernel, tuple(message.inputs), attributes, layout, message.origin))
        return cls(graph.host, tuple(steps))
