"""The default back end, which decides when a graph is fused."""

from __future__ import annotations

from collections.abc import Sequence

from moose_runtime.backends.cpu.marks import without_marks
from moose_runtime.backends.interface import Backend, Definitions, Step, kernel_step
from moose_runtime.backends.reference import ReferenceBackend
from moose_runtime.graph import Instruction

_WORTH_FUSING_BYTES = 1 << 18  # for the average instruction


class CpuBackend(Backend):
    """The back end that fuses elementwise instructions into calls of the vector machine."""

    def first_plan(self, instructions: Sequence[Instruction], definitions: Definitions) -> list[Step] | None:
        if sum(each.layout.nbytes for each in instructions) > _WORTH_FUSING_BYTES * len(instructions):
            return None
        return ReferenceBackend().plan(instructions, definitions)

    def plan(self, instructions: Sequence[Instruction], definitions: Definitions) -> list[Step]:
        from moose_runtime.backends.cpu.planner import plan  # with Numba, as the kernels are

        instructions = without_marks(instructions)
        return [
            kernel_step(*each, definitions)
            if isinstance(each, tuple)
            else Step(instructions[each.position], each, each.inputs, each.results)
            for each in plan(instructions)
        ]
