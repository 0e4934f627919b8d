"""`disclose` only marks a value for the privacy verifier, so a graph is fused as if it had none."""

from __future__ import annotations

from collections.abc import Sequence

from moose_runtime.graph import Instruction


def without_marks(instructions: Sequence[Instruction]) -> list[Instruction]:
    """Return the other instructions, which read each marked value itself."""
    kept: list[Instruction] = []
    moved: list[int] = []  # by old position, the new one
    for step in instructions:
        if step.kernel == "disclose":
            moved.append(moved[step.inputs[0]])
            continue
        if len(kept) < len(moved):
            step = step._replace(inputs=tuple(moved[index] for index in step.inputs))
        moved.append(len(kept))
        kept.append(step)
    return kept
