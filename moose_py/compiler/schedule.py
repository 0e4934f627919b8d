"""Cuts a circuit into one straight line of instructions for each host, ordered by round.

A result is ready in the fewest rounds possible. Within that, messages go as late as they can and values are
computed only when needed, so that few are alive at once. What goes to one peer in a round is one `send`.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from moose_py.protocols.circuit import Circuit, Wire
from moose_runtime.graph import NOTHING, Instruction, PhysicalGraph

Link = tuple[str, str]  # sender and receiver


@dataclass(frozen=True)
class Schedule:
    graphs: dict[str, PhysicalGraph]
    rounds: int
    bytes_by_link: dict[Link, int]


@dataclass(eq=False, slots=True)
class _Task:
    """One host's work for one wire."""

    wire: Wire
    host: str
    inputs: list[_Task] = field(default_factory=list)
    ready: int = 0  # the first round after which it can be done
    due: int = 1 << 62  # the last
    fed: int = 0  # the round of the last message that goes into its value, which a guard's digests do not
    position: int | None = None

    @property
    def is_transfer(self) -> bool:
        return self.wire.kernel == "transfer"


def _inputs_first(root: _Task, pending: Callable[[_Task], Iterable[_Task]]) -> Iterator[_Task]:
    """Depth first, without recursion. `pending` lazily gives a task's inputs that are not yet visited."""
    stack = [(root, iter(pending(root)))]
    while stack:
        if (following := next(stack[-1][1], None)) is None:
            yield stack.pop()[0]
        else:
            stack.append((following, iter(pending(following))))


def _plan(circuit: Circuit) -> tuple[list[_Task], list[_Task]]:
    """The effects, and every task that they need, each after its inputs."""
    known: dict[tuple[Wire, str], _Task] = {}

    def discover(task: _Task) -> Iterator[_Task]:
        host = task.wire.attributes["sender"] if task.is_transfer else task.host
        for operand in task.wire.inputs:
            key = operand.at(host), host
            if is_new := key not in known:
                known[key] = _Task(*key)
            task.inputs.append(known[key])
            if is_new:
                yield known[key]

    effects = [_Task(wire, host) for wire in circuit.effects for host in sorted(wire.hosts or ())]
    tasks = [task for effect in effects for task in _inputs_first(effect, discover)]
    for task in tasks:
        task.ready = max((each.ready for each in task.inputs), default=0) + task.is_transfer
        sources = task.inputs[:1] if task.wire.kernel == "check.same" else task.inputs
        task.fed = max((each.fed for each in sources), default=0) + task.is_transfer
    # The helper could finish its share of a secret rounds before the others, and would hold its messages until then.
    saves = [effect for effect in effects if effect.wire.kernel == "save_share"]
    finished = {save.wire.origin: save.ready for save in sorted(saves, key=attrgetter("ready"))}
    for save in saves:
        save.ready = finished[save.wire.origin]
    for effect in effects:
        effect.due = effect.ready
    for task in reversed(tasks):
        for each in task.inputs:
            each.due = min(each.due, task.due - task.is_transfer)
    return effects, tasks


class _Writer:
    def __init__(self) -> None:
        self.lines: dict[str, list[Instruction]] = defaultdict(list)
        self.traffic: Counter[Link] = Counter()
        self._in_flight: dict[str, dict[str, deque[_Task]]] = defaultdict(lambda: defaultdict(deque))

    def _write(self, task: _Task, kernel: str, inputs: Iterable[_Task], attributes: dict[str, object]) -> None:
        line = self.lines[task.host]
        task.position = len(line)
        line.append(Instruction(kernel, _positions(inputs), attributes, task.wire.layout, task.wire.origin))

    def _receive(self, host: str, sender: str) -> None:
        self._write(self._in_flight[host][sender].popleft(), "receive", (), {"peer": sender})

    def compute(self, root: _Task) -> None:
        def pending(task: _Task) -> Iterable[_Task]:
            """Work that needs no new message comes first, and so overlaps the wait."""
            inputs = [] if task.is_transfer else sorted(task.inputs, key=attrgetter("fed"))
            return (each for each in inputs if each.position is None)

        for task in _inputs_first(root, pending):
            while task.position is None:
                if task.is_transfer:
                    self._receive(task.host, task.inputs[0].host)
                else:
                    self._write(task, task.wire.kernel, task.inputs, dict(task.wire.attributes))

    def send(self, link: Link, transfers: list[_Task]) -> None:
        (sender, receiver), values = link, [transfer.inputs[0] for transfer in transfers]
        for value in values:
            self.compute(value)
        # A send may wait for its peer to read earlier rounds. That cannot deadlock if everyone does so first.
        for peer, queue in self._in_flight[sender].items():
            while queue and queue[0].due < transfers[0].due:
                self._receive(sender, peer)
        origin = transfers[0].wire.origin
        self.lines[sender].append(Instruction("send", _positions(values), {"peer": receiver}, NOTHING, origin))
        self._in_flight[receiver][sender].extend(transfers)
        self.traffic[link] += sum(transfer.wire.layout.nbytes for transfer in transfers)


def _positions(tasks: Iterable[_Task]) -> tuple[int, ...]:
    return tuple(task.position for task in tasks if task.position is not None)


def schedule(circuit: Circuit) -> Schedule:
    effects, tasks = _plan(circuit)
    rounds = max((effect.ready for effect in effects), default=0)
    messages: list[dict[Link, list[_Task]]] = [defaultdict(list) for _ in range(rounds + 2)]
    results: list[list[_Task]] = [[] for _ in messages]
    for task in tasks:
        if task.is_transfer:
            messages[task.due][task.inputs[0].host, task.host].append(task)
    for effect in effects:
        results[effect.ready + 1].append(effect.inputs[0])

    writer = _Writer()
    for bundles, values in zip(messages, results, strict=True):
        for link, transfers in bundles.items():
            writer.send(link, transfers)
        for value in values:
            writer.compute(value)
    for effect in effects:  # last, so that a host saves only once the rest of its work has succeeded
        writer.compute(effect)
    graphs = {host: PhysicalGraph(host, tuple(writer.lines[host])) for host in sorted(writer.lines)}
    return Schedule(graphs, rounds, dict(sorted(writer.traffic.items())))
