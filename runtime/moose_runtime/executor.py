"""Runs a physical graph, the same way in a thread, in a worker and in the caller."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from moose_runtime import kernels
from moose_runtime.errors import InputError, MooseError, ProgramError, StorageError
from moose_runtime.graph import CONTEXT, NOTHING, Instruction, PhysicalGraph, as_stated
from moose_runtime.kernels.randomness import forget_keys
from moose_runtime.storage import Storage, shares, to_layout
from moose_runtime.transport.streams import Inbox, Outbox
from moose_runtime.values import Array, array_to_text

if TYPE_CHECKING:
    from moose_runtime.fusion.planner import Fused

_NOTHING = np.empty(NOTHING.shape, NOTHING.dtype)


@dataclass
class Context:
    """What one host's part in one run can reach."""

    storage: Storage
    arguments: Mapping[str, Array] = field(default_factory=dict)
    inboxes: dict[str, Inbox] = field(default_factory=dict)
    outboxes: dict[str, Outbox] = field(default_factory=dict)
    outputs: dict[str, Array] = field(default_factory=dict)
    error: MooseError | None = None

    def abort(self, error: MooseError) -> None:
        """Stop before the next instruction. Any thread may call this."""
        self.error = self.error or error
        for outbox in self.outboxes.values():
            outbox.close(error)


def _argument(context: Context, step: Instruction) -> Array:
    return context.arguments[step.attributes["name"]]


def _output(context: Context, step: Instruction, value: Array) -> Array:
    context.outputs[step.attributes["name"]] = value
    return value


def _load(context: Context, step: Instruction) -> Array:
    key = step.attributes["key"]
    try:
        return to_layout(context.storage.load(key, step.attributes["query"]), step.layout, f"Stored value {key!r}")
    except InputError as error:
        raise StorageError(error.message, private=error.private) from None


def _save(context: Context, step: Instruction, value: Array) -> Array:
    context.storage.save(step.attributes["key"], array_to_text(value) if step.layout.dtype == "text" else value)
    return value


def _save_share(context: Context, step: Instruction, first: Array, second: Array, tag: Array) -> Array:
    about = dict(step.attributes)
    context.storage.save(about.pop("key"), shares.Share(tag.tobytes().hex(), parts=(first, second), **about))
    return _NOTHING


def _load_tag(context: Context, step: Instruction) -> Array:
    return np.frombuffer(bytes.fromhex(context.storage.load(step.attributes["key"], shares.QUERY).tag), np.uint64)


def _load_share(context: Context, step: Instruction, *tags: Array) -> Array:
    wanted, key = step.attributes, step.attributes["key"]
    share: shares.Share = context.storage.load(key, shares.QUERY)
    if any(tag.tobytes().hex() != share.tag for tag in tags):
        raise StorageError(f"The parties' shares of {key!r} come from different saves. Save it again.")
    if (share.players, share.holder) != (wanted["players"], wanted["holder"]):
        raise StorageError(f"The share of {key!r} is that of {share.holder} among {', '.join(share.players)}.")
    if (share.dtype, share.shape) != (wanted["dtype"], step.layout.shape):
        message = f"The secret {key!r} is not {wanted['dtype']}{list(step.layout.shape)}."
        raise StorageError(message, private=f"It is {share.dtype}{list(share.shape)}.")
    part: Array = share.parts[wanted["part"]]
    return part


def _send(context: Context, step: Instruction, *values: Array) -> Array:
    context.outboxes[step.attributes["peer"]].send(values)
    return _NOTHING


def _receive(context: Context, step: Instruction) -> Array:
    return context.inboxes[step.attributes["peer"]].receive(step.layout)


_EFFECTS: dict[str, Callable[..., Array]] = {
    effect.__name__.lstrip("_"): effect
    for effect in (_argument, _output, _load, _save, _load_tag, _load_share, _save_share, _send, _receive)
}
_STORAGE = ("load", "load_tag", "load_share", "save", "save_share")
_WORTH_FUSING_BYTES = 1 << 18  # for the average instruction


class _Step(NamedTuple):
    instruction: Instruction  # of a batch, its first
    call: Callable[..., Any] | None  # None for an effect
    inputs: tuple[int, ...]
    result: int | tuple[int, ...]  # where it goes; a batch has several
    spent: list[int]  # the values that no later step needs


class Executor:
    """A graph made ready to run any number of times, from any number of threads."""

    def __init__(self, graph: PhysicalGraph) -> None:
        self.graph = graph
        self.arguments, self.outputs = graph.layouts("argument"), graph.layouts("output")
        self.senders, self.receivers = graph.peers("receive"), graph.peers("send")
        self.keys = list(
            dict.fromkeys(
                (step.kernel[:4], step.attributes["key"]) for step in graph.instructions if step.kernel in _STORAGE
            )
        )
        self._table = kernels.load()
        for instruction in graph.instructions:
            if instruction.kernel not in self._table and instruction.kernel not in _EFFECTS:
                raise ProgramError(f"This release has no kernel {instruction.kernel!r}.")
        self._steps = self._prepare(enumerate(graph.instructions))
        sizes = [instruction.layout.nbytes for instruction in graph.instructions]
        held = self.peak_bytes = 0  # of the arrays that are alive at once, as if none were a view of another
        for step, size in zip(self._steps, sizes, strict=True):
            held += size
            self.peak_bytes = max(self.peak_bytes, held)
            held -= sum(sizes[index] for index in step.spent if graph.instructions[index].kernel != "argument")
        # Fusing a graph of small arrays takes longer than one run of it.
        self._runs_until_fusion = 0 if sum(sizes) > _WORTH_FUSING_BYTES * len(sizes) else 1
        self._lock = threading.Lock()

    def _prepare(self, plan: Iterable[tuple[int, Instruction] | Fused]) -> list[_Step]:
        steps = []
        for each in plan:
            if isinstance(each, tuple):
                position, instruction = each
                kernel = self._table.get(instruction.kernel)
                call = kernel and partial(kernel.run, **instruction.attributes)
                steps.append(_Step(instruction, call, instruction.inputs, position, []))
            else:
                steps.append(_Step(self.graph.instructions[each.position], each, each.inputs, each.results, []))
        last_use = {}
        for step in steps:
            for index in (*step.inputs, *([step.result] if isinstance(step.result, int) else step.result)):
                last_use[index] = step
        for index, step in last_use.items():
            step.spent.append(index)
        return steps

    def _next_steps(self) -> list[_Step]:
        with self._lock:
            if self._runs_until_fusion == 0:
                from moose_runtime.fusion.planner import plan  # with Numba, as the kernels are

                self._steps = self._prepare(plan(self.graph.instructions))
            self._runs_until_fusion -= 1
            return self._steps

    def run(self, context: Context) -> None:
        values: dict[int, Any] = {CONTEXT: context}
        try:
            with np.errstate(all="ignore"):  # floats overflow to infinity, and rings wrap
                self._run(self._next_steps(), values, context)
        finally:
            values.clear()  # a traceback would keep them
            forget_keys()

    def _run(self, steps: list[_Step], values: dict[int, Any], context: Context) -> None:
        for instruction, call, inputs, result, spent in steps:
            if context.error:
                raise context.error
            try:
                function = call or partial(_EFFECTS[instruction.kernel], context, instruction)
                if isinstance(result, int):
                    values[result] = as_stated(function(*[values[index] for index in inputs]), instruction)
                else:
                    values.update(zip(result, function(*[values[index] for index in inputs]), strict=True))
            except Exception as cause:
                raise context.error or self._blame(cause, instruction) from None
            for index in spent:
                del values[index]

    def _blame(self, cause: Exception, step: Instruction) -> MooseError:
        if isinstance(cause, MooseError):
            error = cause
        elif isinstance(cause, MemoryError):
            error = MooseError("There is not enough memory for this run.")
        else:  # its text may quote data
            error = ProgramError(f"`{step.kernel}` failed with {type(cause).__name__}.", private=str(cause))
        if error.party is None:
            error.party, error.origin = self.graph.host, step.origin
        return error
