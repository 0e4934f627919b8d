"""Runs a physical graph, the same way in a thread, in a worker and in the caller."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from moose_runtime import kernels
from moose_runtime.errors import InputError, MooseError, ProgramError, StorageError
from moose_runtime.graph import NOTHING, Instruction, PhysicalGraph
from moose_runtime.storage import Storage, shares, to_layout
from moose_runtime.transport.streams import Inbox, Outbox
from moose_runtime.values import DTYPES, Array, array_to_text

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
        table, steps = kernels.load(), graph.instructions
        last_use = list(range(len(steps)))
        for position, step in enumerate(steps):
            if step.kernel not in table and step.kernel not in _EFFECTS:
                raise ProgramError(f"This release has no kernel {step.kernel!r}.")
            for index in step.inputs:
                last_use[index] = position
        self._spent: list[list[int]] = [[] for _ in steps]
        for index, position in enumerate(last_use):
            self._spent[position].append(index)
        held = self.peak_bytes = 0  # of the arrays that are alive at once, as if none were a view of another
        for step, spent in zip(steps, self._spent, strict=True):
            held += step.layout.nbytes
            self.peak_bytes = max(self.peak_bytes, held)
            held -= sum(steps[index].layout.nbytes for index in spent if steps[index].kernel != "argument")
        self._kernels = [
            None if step.kernel in _EFFECTS else partial(table[step.kernel].run, **step.attributes) for step in steps
        ]

    def run(self, context: Context) -> None:
        values: list[Any] = []
        with np.errstate(all="ignore"):  # floats overflow to infinity, and rings wrap
            for step, kernel, spent in zip(self.graph.instructions, self._kernels, self._spent, strict=True):
                if context.error:
                    raise context.error
                try:
                    function = kernel or partial(_EFFECTS[step.kernel], context, step)
                    values.append(np.asarray(function(*[values[index] for index in step.inputs])))
                    if values[-1].shape != step.layout.shape or values[-1].dtype != DTYPES[step.layout.dtype]:
                        raise ProgramError(f"`{step.kernel}` did not give the {step.layout} that the graph states.")
                except Exception as cause:
                    values.clear()  # the traceback would keep them
                    raise context.error or self._blame(cause, step) from None
                for index in spent:
                    values[index] = None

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
