"""Small sends that follow each other closely as one, since each costs a system call. A link is a stream of bytes."""

from __future__ import annotations

from collections.abc import Sequence

from moose_runtime.graph import EFFECTS, Instruction

# Of all that is sent and computed in between, so that no message is held back for long.
_MOST_BYTES, _MOST_INSTRUCTIONS = 1 << 17, 256


def joined(instructions: Sequence[Instruction]) -> list[Instruction]:
    """A send that has moved into a later one is left with no inputs. None moves past another effect, which may wait."""
    result, held, first, size = list(instructions), None, 0, 0
    for position, step in enumerate(instructions):
        size += sum(instructions[index].layout.nbytes for index in step.inputs) if held is not None else 0
        if step.kernel == "send":
            is_near = size <= _MOST_BYTES and position - first <= _MOST_INSTRUCTIONS
            if held is not None and is_near and result[held].attributes["peer"] == step.attributes["peer"]:
                result[position] = step._replace(inputs=result[held].inputs + step.inputs)
                result[held] = result[held]._replace(inputs=())
            else:
                first, size = position, sum(instructions[index].layout.nbytes for index in step.inputs)
            held = position
        elif step.kernel in EFFECTS:
            held = None
    return result
