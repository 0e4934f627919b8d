"""Shares, and how the three parties' own values become shares.

A secret is the sum of three parts, and each party lacks one:

    part 0   helper, second      part 1   helper, first      part 2   first, second

The roles are fixed, as in ASTRA (Chaudhari et al., CCSW 2019). The helper's parts are made of random streams
and of what the helper itself computed, so apart from keys it seldom waits for the pair, and adds no rounds.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from moose_py.protocols.circuit import Circuit, Wire
from moose_runtime.values import Layout


class Trio(NamedTuple):
    helper: str
    first: str
    second: str

    def holders(self, part: int) -> tuple[str, str]:
        return self[part], self[part - 1]


def mask(circuit: Circuit, group: Sequence[str], layout: Layout) -> Wire:
    """The uniform values that hide a message from everyone outside `group`. Every mask comes from here."""
    return circuit.random(group, layout)


@dataclass(frozen=True, eq=False)
class Shared:
    """Three parts of one layout. Party i knows part i; after a product it alone does, and the part is loose.

    A loose part is not random, so it must be masked before it is sent.
    """

    trio: Trio
    parts: tuple[Wire, ...]

    @classmethod
    def of_part(cls, trio: Trio, index: int, value: Wire) -> Shared:
        zeros = value.circuit.zeros(value.layout)
        return cls(trio, tuple(value if each == index else zeros for each in range(3)))

    @classmethod
    def of_helper(cls, trio: Trio, value: Wire) -> Shared:
        """A value that the helper knows, as a loose part."""
        return cls.of_part(trio, 0, value)

    @classmethod
    def of_pair(cls, trio: Trio, value: Wire) -> Shared:
        """A value that the first and the second party both know."""
        return cls.of_part(trio, 2, value)

    @property
    def layout(self) -> Layout:
        return self.parts[0].layout

    def is_loose(self, index: int) -> bool:
        return not self.parts[index].known_to(*self.trio.holders(index))

    def rotated(self, by: int) -> Shared:
        """The same shares, with party `by` in the helper's role."""
        return Shared(Trio(*self.trio[by:], *self.trio[:by]), self.parts[by:] + self.parts[:by])

    def map(self, linear: Callable[[Wire], Wire]) -> Shared:
        return Shared(self.trio, tuple(map(linear, self.parts)))

    def __add__(self, other: Shared) -> Shared:
        return Shared(self.trio, tuple(x + y for x, y in zip(self.parts, other.parts, strict=True)))

    def __sub__(self, other: Shared) -> Shared:
        return Shared(self.trio, tuple(x - y for x, y in zip(self.parts, other.parts, strict=True)))

    def __getitem__(self, rows: slice) -> Shared:
        return self.map(lambda part: part[rows])

    def _with_shared(self, indices: Sequence[int]) -> Shared:
        """Each party among `indices` whose part is loose shares that part."""
        loose = [index for index in indices if self.is_loose(index)]
        zeros = self.parts[0].circuit.zeros(self.layout)
        result = Shared(self.trio, tuple(zeros if i in loose else part for i, part in enumerate(self.parts)))
        for index in loose:
            result += share(self.trio, self.trio[index], self.parts[index])
        return result

    @cached_property
    def _exchanged(self) -> Shared:
        return self._with_shared([1, 2])

    @cached_property
    def replicated(self) -> Shared:
        """With no loose part. One round, and k bits for each that was."""
        return self._exchanged._with_shared([0])

    def split(self) -> tuple[Wire, Wire]:
        """Two terms: one that the pair knows, and one that the helper knows. Free if replicated; else 2k bits."""
        parts = self._exchanged.parts
        return parts[2], parts[0] + parts[1]


def rearranged(kernel: str, inputs: Sequence[Shared], shape: tuple[int, ...], /, **attributes: object) -> Shared:
    """Move or sum elements, part by part."""
    circuit, columns = inputs[0].parts[0].circuit, zip(*(each.parts for each in inputs), strict=True)
    return Shared(inputs[0].trio, tuple(circuit.rearrange(kernel, each, shape, **attributes) for each in columns))


def stacked(*blocks: Shared) -> Shared:
    """Concatenated along the first axis."""
    filled = [block for block in blocks if block.layout.shape[0]] or [blocks[0]]
    shape = (sum(block.layout.shape[0] for block in filled), *filled[0].layout.shape[1:])
    return filled[0] if len(filled) == 1 else rearranged("concatenate", filled, shape, axis=0)


def groups_with(outsider: str, trio: Trio) -> list[list[str]]:
    """Return the two groups under whose keys parts 0 and 1 of an outside owner's secrets are drawn."""
    return [[outsider, *trio.holders(index)] for index in (0, 1)]


def share(trio: Trio, owner: str, value: Wire) -> Shared:
    """One round. An owner among the three sends k bits, and any other sends 2k."""
    circuit, layout = value.circuit, value.layout
    if owner not in trio:
        masks = [mask(circuit, group, layout) for group in groups_with(owner, trio)]
        parts = [*masks, (value - masks[0] - masks[1]).sent(owner, trio.first, trio.second)]
        return Shared(trio, tuple(part.only(*trio.holders(index)) for index, part in enumerate(parts)))
    # The part that the owner lacks is zero. Of its two others, one is a stream and one is sent.
    drawn, sent = {trio.helper: (1, 0), trio.first: (1, 2), trio.second: (0, 2)}[owner]
    hidden = mask(circuit, [owner, *(host for host in trio.holders(drawn) if host != owner)], layout)
    rest = (value - hidden).only(owner).sent(owner, *trio.holders(sent))
    return Shared.of_part(trio, drawn, hidden) + Shared.of_part(trio, sent, rest)
