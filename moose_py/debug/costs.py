"""Works out the rounds, bytes and time of each source line, from the hosts' physical graphs."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from moose_py.analysis.linking import map_instructions
from moose_py.artifacts.program import Program
from moose_py.compiler.schedule import HostPair
from moose_py.compiler.target import NETWORKS
from moose_py.ir.graph import Location
from moose_runtime.errors import ConfigurationError
from moose_runtime.graph import Instruction


@dataclass(frozen=True)
class LineCost:
    """The cost of one source line on the network."""

    location: Location
    rounds: int  # in which it sends anything; lines that do not depend on each other share rounds
    waited: int  # its rounds on the longest chain of messages. Over all lines, these sum to the program's
    bytes_sent: int
    seconds: float


@dataclass(eq=False, slots=True)
class _TimedValue:
    """A value of one host, with the rounds between which it must arrive."""

    step: Instruction
    inputs: tuple[_TimedValue, ...]
    link: HostPair | None  # by which it arrives, if it is received
    ready: int  # the first round after which it can be there
    due: int | None = None  # the last round that delays none of its uses, in which the scheduler sends it


def _timed_values(program: Program) -> list[_TimedValue]:
    """Return the values of all hosts, each after its inputs. A forward pass sets `ready`, and a backward one `due`."""
    values: list[_TimedValue] = []

    def rule(host: str, position: int, step: Instruction, inputs: tuple[_TimedValue, ...]) -> _TimedValue:
        value = _TimedValue(step, inputs, None, max((each.ready for each in inputs), default=0))
        if step.kernel == "receive":
            value.link, value.ready = (step.attributes["peer"], host), value.ready + 1
        if step.kernel != "send":
            values.append(value)
        return value

    map_instructions(program.graphs, rule)
    for value in reversed(values):
        if value.due is None:  # nothing uses it
            value.due = value.ready
        needed = value.due - 1 if value.link else value.due
        for each in value.inputs:
            each.due = needed if each.due is None else min(each.due, needed)
    return values


def _longest_chain(values: Sequence[_TimedValue]) -> Iterator[_TimedValue]:
    """Yield the received values on the longest chain of messages, from the last to the first."""
    while values:
        last = max(values, key=lambda each: each.ready)
        if last.link:
            yield last
        values = last.inputs


class Costs:
    """A program's cost on a network, by line (`lines`), by logical node (`bytes_by_origin`) and in all (`seconds`).

    A round takes the `latency`, in seconds, and then its busiest link's bytes at `bandwidth` bits a second.
    """

    def __init__(self, program: Program, latency: float | None = None, bandwidth: float | None = None) -> None:
        network = NETWORKS[program.target.network]
        self.latency = network.nanoseconds_per_round / 1e9 if latency is None else latency
        self.bandwidth = 8e9 / network.nanoseconds_per_byte if bandwidth is None else bandwidth
        if not isinstance(self.latency, int | float | np.floating) or not 0 <= self.latency < math.inf:
            raise ConfigurationError(f"The latency is a finite time of 0 or more, and {latency!r} is not.")
        if not isinstance(self.bandwidth, int | float | np.floating) or not self.bandwidth >= 1:
            raise ConfigurationError("The bandwidth is a number, and at least one bit a second.")

        values, nodes = _timed_values(program), program.logical.nodes
        self.bytes_by_origin = Counter[int]()
        rounds: dict[Location, set[int | None]] = defaultdict(set)
        # The bytes by round, then by link, and then by source line.
        traffic: dict[int | None, dict[HostPair, Counter[Location]]] = defaultdict(lambda: defaultdict(Counter))
        sent, on_busiest_link = Counter[Location](), Counter[Location]()
        for value in values:
            if value.link:
                location, size = nodes[value.step.origin].location, value.step.layout.nbytes
                self.bytes_by_origin[value.step.origin] += size
                sent[location] += size
                rounds[location].add(value.due)
                traffic[value.due][value.link][location] += size
        for links in traffic.values():
            on_busiest_link.update(max(links.values(), key=lambda each: each.total()))
        waited = Counter(nodes[value.step.origin].location for value in _longest_chain(values))

        def seconds(line: Location) -> float:
            return waited[line] * self.latency + 8 * on_busiest_link[line] / self.bandwidth

        lines = [line for line in dict.fromkeys(node.location for node in nodes) if line in sent]
        self.lines = [LineCost(line, len(rounds[line]), waited[line], sent[line], seconds(line)) for line in lines]
        self.seconds = sum(line.seconds for line in self.lines)
