"""Rounds, bytes and time by source line, read from the parties' graphs."""

from __future__ import annotations

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from moose_py.artifacts.program import Program
from moose_py.compiler.schedule import Link
from moose_py.compiler.target import NETWORKS
from moose_py.ir.graph import Location
from moose_runtime.errors import ConfigurationError
from moose_runtime.graph import Instruction


@dataclass(frozen=True)
class LineCost:
    location: Location
    rounds: int  # in which it sends anything; lines that do not depend on each other share rounds
    waited: int  # its rounds on the longest chain of messages. Over all lines, these sum to the program's
    bytes_sent: int
    seconds: float


@dataclass(eq=False, slots=True)
class _TimedValue:
    step: Instruction
    inputs: list[_TimedValue]
    link: Link | None  # by which it arrives
    ready: int  # the first round after which it can be there
    due: int = field(default=1 << 62)  # the last, which is when the scheduler sends it


def _values(program: Program) -> list[_TimedValue]:
    """Of all hosts, each after its inputs, with what is received tied to what was sent."""
    in_flight: dict[Link, deque[_TimedValue]] = defaultdict(deque)
    found: list[_TimedValue] = []

    def play(host: str) -> Iterator[bool]:
        """Yields while it waits for a message."""
        own: list[_TimedValue] = []
        for step in program.graphs[host].instructions:
            inputs, link = [own[index] for index in step.inputs], None
            if step.kernel == "receive":
                link = step.attributes["peer"], host
                while not in_flight[link]:
                    yield True
                inputs = [in_flight[link].popleft()]
            own.append(_TimedValue(step, inputs, link, max((each.ready for each in inputs), default=0) + bool(link)))
            if step.kernel == "send":
                in_flight[host, step.attributes["peer"]].extend(inputs)
            else:
                found.append(own[-1])

    hosts = list(map(play, program.graphs))
    while hosts:
        hosts = [host for host in hosts if next(host, False)]
    for value in reversed(found):
        value.due = value.ready if value.due == 1 << 62 else value.due
        for each in value.inputs:
            each.due = min(each.due, value.due - bool(value.link))
    return found


class Costs:
    """A round takes the `latency`, in seconds, and then its busiest link's bytes at `bandwidth` bits a second."""

    def __init__(self, program: Program, latency: float | None = None, bandwidth: float | None = None) -> None:
        network = NETWORKS[program.target.network]
        self.latency = network.nanoseconds_per_round / 1e9 if latency is None else latency
        self.bandwidth = 8e9 / network.nanoseconds_per_byte if bandwidth is None else bandwidth
        if not isinstance(self.latency, int | float | np.floating) or not 0 <= self.latency < math.inf:
            raise ConfigurationError(f"The latency is a finite time of 0 or more, and {latency!r} is not.")
        if not isinstance(self.bandwidth, int | float | np.floating) or not self.bandwidth >= 1:
            raise ConfigurationError("The bandwidth is a number, and at least one bit a second.")

        values, nodes = _values(program), program.logical.nodes
        self.bytes_by_origin = Counter[int]()
        rounds: dict[Location, set[int]] = defaultdict(set)
        traffic: dict[int, dict[Link, Counter[Location]]] = defaultdict(lambda: defaultdict(Counter))
        sent, waited, carried = Counter[Location](), Counter[Location](), Counter[Location]()
        for value in values:
            if value.link:
                location, size = nodes[value.step.origin].location, value.step.layout.nbytes
                self.bytes_by_origin[value.step.origin] += size
                sent[location] += size
                rounds[location].add(value.due)
                traffic[value.due][value.link][location] += size
        for links in traffic.values():
            carried.update(max(links.values(), key=lambda each: each.total()))
        chain = values
        while (last := max(chain, key=lambda each: each.ready, default=None)) and last.ready:
            waited[nodes[last.step.origin].location] += bool(last.link)
            chain = last.inputs

        def seconds(line: Location) -> float:
            return waited[line] * self.latency + 8 * carried[line] / self.bandwidth

        lines = [line for line in dict.fromkeys(node.location for node in nodes) if line in sent]
        self.lines = [LineCost(line, len(rounds[line]), waited[line], sent[line], seconds(line)) for line in lines]
        self.seconds = sum(line.seconds for line in self.lines)
