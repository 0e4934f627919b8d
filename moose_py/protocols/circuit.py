"""All parties' work as one graph of kernel calls, in which every value records who knows it.

A result is known to the hosts that know all its inputs, and to others only by `Wire.sent`. So a protocol
cannot use a value where it is not known, and the scheduler can cut the graph by host.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from moose_py.errors import TraceError
from moose_py.ir.graph import fingerprint
from moose_runtime import kernels
from moose_runtime.graph import MOST_INSTRUCTIONS
from moose_runtime.kernels.randomness import KEY, UNIFORM
from moose_runtime.values import DTYPES, Array, Attributes, Layout, Shape

Hosts = frozenset[str] | None  # None is everyone

_BOOLEAN = ("bool", "bits")


@dataclass(eq=False, slots=True, repr=False)
class Wire:
    """An array. The operators are those of its ring; for booleans, `+` is XOR and `*` is AND."""

    circuit: Circuit
    kernel: str
    inputs: tuple[Wire, ...]
    attributes: Attributes
    layout: Layout
    hosts: Hosts
    origin: int

    @property
    def dtype(self) -> str:
        return self.layout.dtype

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def bits(self) -> int:
        return 8 * DTYPES[self.dtype].itemsize

    @property
    def is_zero(self) -> bool:
        return self.kernel == "zeros"

    def known_to(self, *hosts: str) -> bool:
        return self.hosts is None or self.hosts.issuperset(hosts)

    def at(self, host: str) -> Wire:
        """The wire by which `host` comes to know this value."""
        if not self.known_to(host):
            raise AssertionError(f"{host} does not know this result of {self.kernel}")
        if self.kernel != "alias":
            return self
        return next(each for each in self.inputs if each.known_to(host)).at(host)

    def sent(self, sender: str, *receivers: str) -> Wire:
        """The same value, now known to `receivers` too."""
        if 0 in self.shape:
            return self.circuit.zeros(self.layout)
        copies = [
            self.circuit.wire("transfer", [self], self.layout, frozenset([receiver]), sender=sender)
            for receiver in receivers
            if not self.known_to(receiver)
        ]
        return self.circuit.alias([self, *copies])

    def only(self, *hosts: str) -> Wire:
        """The same value, which no other host is to work on. A public one stays public."""
        if self.hosts is None or self.hosts == set(hosts):
            return self
        return self.circuit.wire("alias", [self], self.layout, self.hosts.intersection(hosts))

    def apply(self, kernel: str, layout: Layout | None = None, /, **attributes: Any) -> Wire:
        return self.circuit.apply(kernel, [self], layout or self.layout, **attributes)

    def linear(self, kernel: str, layout: Layout | None = None, /, **attributes: Any) -> Wire:
        """Apply a kernel that takes zeros to zeros."""
        if self.is_zero:
            return self.circuit.zeros(layout or self.layout)
        return self.apply(kernel, layout, **attributes)

    def like(self, value: Wire | int) -> Wire:
        """A number as a scalar of this ring."""
        if isinstance(value, Wire):
            return value
        if self.dtype == "bool":
            return self.circuit.constant(np.array(value & 1, bool), "bool")
        data = (value % (1 << self.bits)).to_bytes(self.bits // 8, "little")
        return self.circuit.constant(np.frombuffer(data, DTYPES[self.dtype]).reshape(()), self.dtype)

    def _combine(self, ring_kernel: str, boolean_kernel: str, other: Wire) -> Wire:
        kernel = boolean_kernel if self.dtype in _BOOLEAN else ring_kernel
        return self.circuit.apply(kernel, [self, other], Layout(self.dtype, self._joint_shape(other)))

    def _joint_shape(self, other: Wire) -> Shape:
        return self.shape if self.shape == other.shape else np.broadcast_shapes(self.shape, other.shape)

    def __add__(self, value: Wire | int) -> Wire:
        other = self.like(value)
        if self.is_zero or other.is_zero:
            return (other if self.is_zero else self).broadcast_to(self._joint_shape(other))
        return self._combine("ring.add", "bits.xor", other)

    def __sub__(self, value: Wire | int) -> Wire:
        other = self.like(value)
        if self.is_zero or other.is_zero:
            return self + -other
        return self._combine("ring.subtract", "bits.xor", other)

    def __mul__(self, value: Wire | int) -> Wire:
        other = self.like(value)
        if self.is_zero or other.is_zero:
            return self.circuit.zeros(Layout(self.dtype, self._joint_shape(other)))
        return self._combine("ring.multiply", "bits.and", other)

    def __matmul__(self, other: Wire) -> Wire:
        batch = np.broadcast_shapes(self.shape[:-2], other.shape[:-2])
        layout = Layout(self.dtype, (*batch, self.shape[-2], other.shape[-1]))
        if self.is_zero or other.is_zero:
            return self.circuit.zeros(layout)
        return self.circuit.apply("ring.matmul", [self, other], layout)

    def __neg__(self) -> Wire:
        if self.dtype in _BOOLEAN:
            return self
        return self.inputs[0] if self.kernel == "ring.negate" else self.linear("ring.negate")

    def __invert__(self) -> Wire:
        """NOT, of booleans."""
        return self + -1

    def __lshift__(self, bits: int) -> Wire:
        return self.linear("ring.shift_left", bits=bits) if bits else self

    def __rshift__(self, bits: int) -> Wire:
        return self.shifted_right(bits, signed=False)

    def shifted_right(self, bits: int, signed: bool) -> Wire:
        return self.linear("ring.shift_right", bits=bits, signed=signed) if bits else self

    def __getitem__(self, part: slice) -> Wire:
        rows = range(self.shape[0])[part]
        if rows == range(self.shape[0]):
            return self
        layout = Layout(self.dtype, (len(rows), *self.shape[1:]))
        return self.linear("slice", layout, axis=0, start=rows.start, count=len(rows), step=rows.step)

    def resized(self, dtype: str, signed: bool = False) -> Wire:
        """The same number in another ring. A boolean becomes 0 or 1."""
        if self.dtype == dtype:
            return self
        source = self.viewed("uint8") if self.dtype == "bool" else self
        return source.linear("ring.resize", Layout(dtype, self.shape), dtype=dtype, signed=signed)

    def viewed(self, dtype: str) -> Wire:
        return self if self.dtype == dtype else self.linear("view", Layout(dtype, self.shape), dtype=dtype)

    def reshaped(self, shape: Shape) -> Wire:
        return self if self.shape == shape else self.linear("reshape", Layout(self.dtype, shape), shape=shape)

    def broadcast_to(self, shape: Shape) -> Wire:
        if self.shape == shape:
            return self
        return self.linear("broadcast_to", Layout(self.dtype, shape), shape=shape)

    def planes(self, count: int) -> Wire:
        """The lowest `count` bits of ring elements, a packed row for each."""
        return self.linear("bits.planes", Layout("bits", (count, words_for(self.shape))), count=count)

    def packed(self, leading: int) -> Wire:
        """Booleans with all but the `leading` axes packed into one axis of words."""
        layout = Layout("bits", (*self.shape[:leading], words_for(self.shape[leading:])))
        return self.linear("bits.pack", layout, leading=leading)

    def unpacked(self, shape: Shape) -> Wire:
        """Booleans of `shape` in place of the last axis."""
        return self.linear("bits.unpack", Layout("bool", self.shape[:-1] + shape), shape=shape)


def words_for(shape: Shape) -> int:
    return -(-math.prod(shape) // 64)


class Circuit:
    def __init__(self, bytes_per_round: int = 0) -> None:
        self.bytes_per_round = bytes_per_round  # what a protocol may add to save a round
        self.origin = 0  # of the wires made from now on
        self.effects: list[Wire] = []
        self._kernels = kernels.load()
        self._wires: dict[Hashable, Wire] = {}
        self._draws = 0
        self._keys: dict[frozenset[str], Wire] = {}

    def wire(self, kernel: str, inputs: Sequence[Wire], layout: Layout, hosts: Hosts, /, **attributes: Any) -> Wire:
        """A new wire, or an earlier one that means the same."""
        key = kernel, tuple(inputs), layout, hosts, fingerprint(attributes)
        if key not in self._wires:
            if len(self._wires) >= MOST_INSTRUCTIONS:
                raise TraceError(
                    f"The computation compiles to more than {MOST_INSTRUCTIONS:,} instructions, which is the most in "
                    "one program. Work on whole tensors, or spread the work over several runs."
                )
            self._wires[key] = Wire(self, kernel, tuple(inputs), attributes, layout, hosts, self.origin)
        return self._wires[key]

    def apply(self, kernel: str, inputs: Sequence[Wire], layout: Layout, /, **attributes: Any) -> Wire:
        """Call a kernel wherever its inputs are known, or at once if they are constants."""
        if 0 in layout.shape:
            return self.zeros(layout)
        knowers = [each.hosts for each in inputs if each.hosts is not None]
        if not knowers and self._may_fold(kernel, inputs, layout):
            self._kernels[kernel].rule.check([each.layout for each in inputs], attributes, layout)
            values = [self._kernels[each.kernel].run(**each.attributes) for each in inputs]
            with np.errstate(all="ignore"):
                return self.constant(np.asarray(self._kernels[kernel].run(*values, **attributes)), layout.dtype)
        return self.wire(kernel, inputs, layout, frozenset.intersection(*knowers) if knowers else None, **attributes)

    def _may_fold(self, kernel: str, inputs: Sequence[Wire], layout: Layout) -> bool:
        """Only if every machine would get the same bytes, and the program does not grow."""
        held = sum(math.prod(each.shape) for each in inputs if each.kernel == "constant")
        return (
            self._kernels[kernel].exact
            and all(each.kernel in ("constant", "zeros") for each in inputs)
            and math.prod(layout.shape) <= max(held, 1)
        )

    def rearrange(self, kernel: str, inputs: Sequence[Wire], shape: Shape, /, **attributes: Any) -> Wire:
        """Call a kernel that moves or sums elements."""
        layout = Layout(inputs[0].dtype, shape)
        if all(each.is_zero for each in inputs):
            return self.zeros(layout)
        return self.apply(kernel, inputs, layout, **attributes)

    def alias(self, copies: Sequence[Wire]) -> Wire:
        """One wire for equal values that different hosts know."""
        if len(copies) == 1 or copies[0].hosts is None:
            return copies[0]
        hosts = frozenset(host for each in copies for host in each.hosts or ())
        return self.wire("alias", copies, copies[0].layout, hosts)

    def zeros(self, layout: Layout) -> Wire:
        return self.wire("zeros", [], layout, None, dtype=layout.dtype, shape=layout.shape)

    def constant(self, value: Array, dtype: str) -> Wire:
        layout = Layout(dtype, value.shape)
        if not np.ascontiguousarray(value).reshape(-1).view(np.uint8).any():
            return self.zeros(layout)
        return self.wire("constant", [], layout, None, value=value)

    def key(self, group: Iterable[str]) -> Wire:
        """Return the key that only `group` knows, which is new in every run.

        The first host of the first call for a group makes the key, and sends it to the others.
        """
        first, *others = group
        members = frozenset([first, *others])
        if members not in self._keys:  # not through `wire`, which would merge a host's keys
            key = Wire(self, "random.key", (), {}, KEY, frozenset([first]), self.origin)
            self._keys[members] = key.sent(first, *others)
        return self._keys[members]

    def random(self, group: Iterable[str], layout: Layout) -> Wire:
        """Return fresh uniform values that only `group` knows."""
        if layout.dtype not in UNIFORM:
            raise TraceError(f"This op cannot take or give a secret {layout.dtype}, since no mask would hide one.")
        self._draws += 1
        return self.key(group).apply("random.draw", layout, nonce=self._draws, **layout._asdict())
