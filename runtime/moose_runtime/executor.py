"""Runs a physical graph, the same way in a thread, in a worker and in the caller."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from moose_runtime import kernels
from moose_runtime.backends.cpu.marks import without_marks
from moose_runtime.context import RunContext
from moose_runtime.effects import EFFECT_TABLE
from moose_runtime.errors import MooseError, ProgramError, RefusedError
from moose_runtime.graph import CONTEXT, Instruction, PhysicalGraph, as_stated
from moose_runtime.kernels.randomness import forget_keys
from moose_runtime.layouts import check_layouts
from moose_runtime.memory import memory_bytes
from moose_runtime.storage import Storage
from moose_runtime.storage.locks import Claim
from moose_runtime.transaction import Secret, Transaction, claim_for, secrets_of
from moose_runtime.transport.channel import corking
from moose_runtime.transport.peers import Peers

if TYPE_CHECKING:
    from moose_runtime.backends.cpu.planner import Fused


_STORAGE = ("load", "load_tag", "load_share", "save", "save_share")
_VIEWS = ("broadcast_to", "disclose", "reshape", "slice", "transpose", "view", "zeros")  # which may take no memory
_ALWAYS_FITS_BYTES = 1 << 26
_WORTH_CORKING_BYTES = 1 << 20  # at the run's peak
_WORTH_FUSING_BYTES = 1 << 18  # for the average instruction


class _BoundInstruction(NamedTuple):
    instruction: Instruction  # of a batch, its first
    call: Callable[..., Any] | None  # None for an effect
    inputs: tuple[int, ...]
    result: int | tuple[int, ...]  # where it goes; a batch has several
    spent: list[int]  # the values that no later step needs


class Executor:
    """A graph made ready to run any number of times, from any number of threads."""

    def __init__(self, graph: PhysicalGraph, secrets: Sequence[Secret] = ()) -> None:
        """`secrets` are to be settled among their players, apart from those that the graph uses."""
        check_layouts(graph)
        self.graph = graph
        self.arguments, self.outputs = graph.layouts("argument"), graph.layouts("output")
        self._secrets = [*secrets_of(graph), *secrets]
        players = {player for secret in self._secrets for player in secret.players} - {graph.host}
        self.senders, self.receivers = graph.peers("receive") | players, graph.peers("send") | players
        self.keys = list(
            dict.fromkeys(
                (step.kernel[:4], step.attributes["key"]) for step in graph.instructions if step.kernel in _STORAGE
            )
        )
        self._table = kernels.load()
        self._steps = self._prepare(graph.instructions, enumerate(graph.instructions))
        sizes = [instruction.layout.nbytes for instruction in graph.instructions]
        self.peak_bytes = self._peak(sizes)  # as if no array were a view of another
        self._least_bytes = 0  # that a run needs, if that is worth a look at this machine's memory
        if self.peak_bytes > _ALWAYS_FITS_BYTES:
            made = [0 if step.kernel in _VIEWS else step.layout.nbytes for step in graph.instructions]
            self._least_bytes = max(self._peak(made), *sizes)
        # Fusing a graph of small arrays takes longer than one run of it.
        self._runs_until_fusion = 0 if sum(sizes) > _WORTH_FUSING_BYTES * len(sizes) else 1
        self._lock = threading.Lock()

    def _peak(self, sizes: Sequence[int]) -> int:
        """Return the most bytes that are alive at once, if the instructions' results have these sizes."""
        held = peak = 0
        for step, size in zip(self._steps, sizes, strict=True):
            held += size
            peak = max(peak, held)
            held -= sum(sizes[index] for index in step.spent if self.graph.instructions[index].kernel != "argument")
        return peak

    def _check_memory(self) -> None:
        """Refuse at once a run that would take minutes to fill the memory, and then be killed by the system."""
        if self._least_bytes and self._least_bytes > (most := memory_bytes()):
            error = RefusedError(
                f"The run needs at least {self._least_bytes >> 20:,} MB, and the limit is the {most >> 20:,} MB that "
                "this process can have. Use smaller tensors, or fewer rows in each run."
            )
            raise self._blame(error, max(self.graph.instructions, key=lambda step: step.layout.nbytes))

    def _prepare(
        self, instructions: Sequence[Instruction], plan: Iterable[tuple[int, Instruction] | Fused]
    ) -> list[_BoundInstruction]:
        steps = []
        for each in plan:
            if isinstance(each, tuple):
                position, instruction = each
                kernel = self._table.get(instruction.kernel)
                call = kernel and partial(kernel.run, **instruction.attributes)
                steps.append(_BoundInstruction(instruction, call, instruction.inputs, position, []))
            else:
                steps.append(_BoundInstruction(instructions[each.position], each, each.inputs, each.results, []))
        last_use = {}
        for step in steps:
            for index in (*step.inputs, *([step.result] if isinstance(step.result, int) else step.result)):
                last_use[index] = step
        for index, step in last_use.items():
            step.spent.append(index)
        return steps

    def _next_steps(self) -> list[_BoundInstruction]:
        with self._lock:
            if self._runs_until_fusion == 0:
                from moose_runtime.backends.cpu.planner import plan  # with Numba, as the kernels are

                instructions = without_marks(self.graph.instructions)
                self._steps = self._prepare(instructions, plan(instructions))
            self._runs_until_fusion -= 1
            return self._steps

    def claim(self, storage: Storage) -> Claim | None:
        """Return the locks that the caller of `run` must hold, if the graph uses stored secrets."""
        return claim_for(self._secrets, storage.shares) if self._secrets else None

    def corking(self, context: RunContext) -> AbstractContextManager[None]:
        """Have a run on small arrays gather its messages, since one of gRPC's costs more than such a run's steps."""
        if self.peak_bytes > _WORTH_CORKING_BYTES:
            return nullcontext()
        return corking(list(context.outboxes.values()), list(context.inboxes.values()))

    def run(self, context: RunContext) -> None:
        self._check_memory()
        if not self._secrets:
            self._run_graph(context)
            return
        host, peers = self.graph.host, Peers(context.inboxes, context.outboxes)
        context.transaction = Transaction(host, self._secrets, context.storage.shares, peers, context.check)
        try:
            context.transaction.begin()
            self._run_graph(context)
            context.transaction.commit()
        except MooseError as error:
            error.party = error.party or host
            raise context.error or error from None
        finally:
            context.transaction.close()
            del context.transaction

    def _run_graph(self, context: RunContext) -> None:
        values: dict[int, Any] = {CONTEXT: context}
        try:
            with np.errstate(all="ignore"):  # floats overflow to infinity, and rings wrap
                self._run(self._next_steps(), values, context)
        finally:
            values.clear()  # a traceback would keep them
            forget_keys()

    def _run(self, steps: list[_BoundInstruction], values: dict[int, Any], context: RunContext) -> None:
        for instruction, call, inputs, result, spent in steps:
            if context.error:
                raise context.error
            try:
                function = call or partial(
                    EFFECT_TABLE[instruction.kernel].run, context, instruction.layout, **instruction.attributes
                )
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
