"""Finds the messages that a host could work out from a value that is disclosed to it.

A host opens a value by adding messages to what it has. So any one of those messages is the value less the other terms,
and tells the host nothing more. That holds only if the host does nothing else with the message, and only once for each.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from moose_runtime.graph import Instruction

SUMS = frozenset({"ring.add", "ring.subtract", "bits.xor"})


def _only_opened(steps: Sequence[Instruction]) -> list[bool]:
    """Return for each value whether it goes into nothing but disclosed values, by way of sums in its own layout."""
    flags = [step.kernel == "receive" or step.kernel in SUMS for step in steps]
    for position in reversed(range(len(steps))):
        step = steps[position]
        for index in step.inputs:
            if not (flags[position] or step.kernel == "disclose") or steps[index].layout != step.layout:
                flags[index] = False
    return flags


def openings(steps: Sequence[Instruction]) -> Iterator[list[int]]:
    """Yield for each disclosure in a host's graph the positions of some messages, of which any one follows from it."""
    is_unclaimed = _only_opened(steps)  # a flag is cleared once some disclosure's sum has taken that value
    for step in steps:
        if step.kernel != "disclose":
            continue
        terms, stack = [], list(step.inputs)
        while stack:
            if is_unclaimed[position := stack.pop()]:
                is_unclaimed[position] = False
                terms.append(position)
                stack.extend(steps[position].inputs)
        # A message that is added twice no longer follows from the sum, which has lost its top bit.
        times = Counter(step.inputs)  # how often each value goes into the sum, where 2 stands for any more
        for position in sorted(terms, reverse=True):
            for index in steps[position].inputs:
                times[index] = min(times[index] + times[position], 2)
        yield [position for position in terms if steps[position].kernel == "receive" and times[position] == 1]
