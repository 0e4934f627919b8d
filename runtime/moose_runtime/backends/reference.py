"""The reference back end, which calls each instruction's kernel on whole NumPy arrays, in the graph's order."""

from __future__ import annotations

from collections.abc import Sequence

from moose_runtime.backends.interface import Backend, Definitions, PlanStep, kernel_step
from moose_runtime.graph import Instruction


class ReferenceBackend(Backend):
    """The back end that defines what a graph computes. Each instruction is one step."""

    def plan(self, instructions: Sequence[Instruction], definitions: Definitions) -> list[PlanStep]:
        return [kernel_step(position, each, definitions) for position, each in enumerate(instructions)]
