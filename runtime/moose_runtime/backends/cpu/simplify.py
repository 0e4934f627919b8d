"""These rewrites prepare a graph for the planner, and change no byte that it sends, saves or outputs."""

from __future__ import annotations

from collections.abc import Sequence

from moose_runtime.backends.interface import Definitions
from moose_runtime.graph import Instruction
from moose_runtime.kernels.table import KernelTrait, names_with

# These bound all that is sent and computed while a send is held back, so that no message waits for long.
_MOST_HELD_BYTES, _MOST_HELD_INSTRUCTIONS = 1 << 17, 256


def without_marks(instructions: Sequence[Instruction]) -> list[Instruction]:
    """Drop each `disclose`, which only marks a value for the privacy verifier. Its readers read the value itself."""
    kept: list[Instruction] = []
    new_positions: list[int] = []
    for instruction in instructions:
        if instruction.kernel == "disclose":
            new_positions.append(new_positions[instruction.inputs[0]])
            continue
        if len(kept) < len(new_positions):
            instruction = instruction._replace(inputs=tuple(new_positions[index] for index in instruction.inputs))
        new_positions.append(len(kept))
        kept.append(instruction)
    return kept


def join_sends(instructions: Sequence[Instruction], definitions: Definitions) -> list[Instruction]:
    """Join small sends to one peer that follow each other closely, since each costs a system call.

    A link is a stream of bytes, so the peer sees no difference. A send that has moved into a later one stays in its
    place with no inputs. No send moves past another effect, which may wait.
    """

    def bytes_read(instruction: Instruction) -> int:
        return sum(instructions[index].layout.nbytes for index in instruction.inputs)

    effects, result = names_with(KernelTrait.EFFECT, definitions), list(instructions)
    held, held_since, held_bytes = None, 0, 0  # `held` is the position of a send that a later one may take in
    for position, instruction in enumerate(instructions):
        if held is not None:
            held_bytes += bytes_read(instruction)
        if instruction.kernel == "send":
            is_near = held_bytes <= _MOST_HELD_BYTES and position - held_since <= _MOST_HELD_INSTRUCTIONS
            if held is not None and is_near and result[held].attributes["peer"] == instruction.attributes["peer"]:
                result[position] = instruction._replace(inputs=result[held].inputs + instruction.inputs)
                result[held] = result[held]._replace(inputs=())
            else:
                held_since, held_bytes = position, bytes_read(instruction)
            held = position
        elif instruction.kernel in effects:
            held = None
    return result
