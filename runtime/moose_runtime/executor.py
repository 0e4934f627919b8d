"""The executor, which runs a physical graph in the same way in a thread, in a worker and in the caller.

A back end makes the plan. The executor does all that must not depend on the back end: it checks the graph, refuses a
run that cannot fit in memory, commits stored secrets, frees each array after its last use, and blames errors.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from moose_runtime import backends
from moose_runtime.backends.interface import CONTEXT, Backend, Definitions, PlanStep
from moose_runtime.context import RunContext
from moose_runtime.effects import all_definitions
from moose_runtime.errors import MooseError, ProgramError, RefusedError
from moose_runtime.graph import Instruction, PhysicalGraph, as_stated
from moose_runtime.kernels.randomness import forget_keys
from moose_runtime.kernels.table import KernelTrait, names_with
from moose_runtime.layouts import check_layouts
from moose_runtime.memory import memory_bytes
from moose_runtime.storage import Storage
from moose_runtime.storage.shares.locks import Claim
from moose_runtime.transaction import SecretUse, Transaction, claim_for, secrets_of
from moose_runtime.transport.channel import corking
from moose_runtime.transport.peers import Peers

_ALWAYS_FITS_BYTES = 1 << 26
_WORTH_CORKING_BYTES = 1 << 20  # at the run's peak

# The fields of a `PlanStep`, and then the values that no later step reads.
_FreeingStep: TypeAlias = tuple[Instruction, Callable[..., Any], tuple[int, ...], int | tuple[int, ...], list[int]]


def _with_last_uses(plan: Sequence[PlanStep]) -> list[_FreeingStep]:
    """Add to each step the values that can be freed after it."""
    steps: list[_FreeingStep] = [(*step, []) for step in plan]
    freed_by = {}  # for each value, the `spent` list of the last step that reads or makes it
    for _, _, inputs, result, spent in steps:
        for index in (*inputs, result) if isinstance(result, int) else (*inputs, *result):
            freed_by[index] = spent
    for index, spent in freed_by.items():
        spent.append(index)
    return steps


def _peak_bytes(instructions: Sequence[Instruction], sizes: Sequence[int]) -> int:
    """Return the most bytes that are alive at once, if the instructions' results have these sizes."""
    last_use = list(range(len(instructions)))
    for position, instruction in enumerate(instructions):
        for index in instruction.inputs:
            last_use[index] = position
    changes = [*sizes, 0]  # how the live bytes change at each position: a result is added, and freed after its last use
    for instruction, size, position in zip(instructions, sizes, last_use, strict=True):
        if instruction.kernel != "argument":  # an argument is never freed, since the run's context keeps it
            changes[position + 1] -= size
    return max(accumulate(changes))


def _storage_keys(instructions: Sequence[Instruction], definitions: Definitions) -> list[tuple[str, str]]:
    """Return each distinct use of the host's storage, as "load" or "save" and the key. Policies judge these."""
    verbs = dict.fromkeys(names_with(KernelTrait.LOADS, definitions), "load")
    verbs |= dict.fromkeys(names_with(KernelTrait.SAVES, definitions), "save")
    uses = ((verbs[each.kernel], each.attributes["key"]) for each in instructions if each.kernel in verbs)
    return list(dict.fromkeys(uses))


class Executor:
    """A checked graph that can run any number of times, from any number of threads.

    `secrets` are settled among their players in each run, as well as those that the graph itself uses. Without a
    `backend`, the default of the process makes the plans.
    """

    def __init__(self, graph: PhysicalGraph, secrets: Sequence[SecretUse] = (), backend: Backend | None = None) -> None:
        check_layouts(graph)
        self.graph, self._backend, self._definitions = graph, backend, all_definitions()
        self.arguments, self.outputs = graph.layouts("argument"), graph.layouts("output")
        self._secrets = [*secrets_of(graph), *secrets]
        players = {player for secret in self._secrets for player in secret.players} - {graph.host}
        self.senders, self.receivers = graph.peers("receive") | players, graph.peers("send") | players
        self.keys = _storage_keys(graph.instructions, self._definitions)
        sizes = [instruction.layout.nbytes for instruction in graph.instructions]
        self.peak_bytes = _peak_bytes(graph.instructions, sizes)  # as if no array were a view of another
        self._least_bytes = 0  # the memory that a run needs at least, or 0 if it is too small to be worth checking
        if self.peak_bytes > _ALWAYS_FITS_BYTES:
            views = names_with(KernelTrait.VIEW, self._definitions)
            allocated = [0 if each.kernel in views else each.layout.nbytes for each in graph.instructions]
            self._least_bytes = max(_peak_bytes(graph.instructions, allocated), *sizes)
        self._lock = threading.Lock()
        self._has_run = False
        self._steps: list[_FreeingStep] | None = None

    def claim(self, storage: Storage) -> Claim | None:
        """Return the locks that the caller of `run` must hold, if the graph uses stored secrets."""
        return claim_for(self._secrets, storage.shares) if self._secrets else None

    def corking(self, context: RunContext) -> AbstractContextManager[None]:
        """Return a context in which a run on small arrays holds back its messages, and sends several as one.

        One gRPC message costs more than the steps of such a run. For a run on large arrays the context does nothing.
        """
        if self.peak_bytes > _WORTH_CORKING_BYTES:
            return nullcontext()
        return corking(list(context.outboxes.values()), list(context.inboxes.values()))

    def run(self, context: RunContext) -> None:
        """Run the graph once, and leave its outputs in `context`. Secrets are saved by all their players or by none."""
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

    def _check_memory(self) -> None:
        """Refuse at once a run that would take minutes to fill the memory, and then be killed by the system."""
        if self._least_bytes and self._least_bytes > (most := memory_bytes()):
            error = RefusedError(
                f"The run needs at least {self._least_bytes >> 20:,} MB, and the limit is the {most >> 20:,} MB that "
                "this process can have. Use smaller tensors, or fewer rows in each run."
            )
            raise self._blame(error, max(self.graph.instructions, key=lambda each: each.layout.nbytes))

    def _steps_for_run(self) -> list[_FreeingStep]:
        """Return the back end's plan, which is made once and kept.

        A back end may give the first run a plan that is quicker to make, since many graphs run only once.
        """
        with self._lock:
            if self._steps is None:
                backend, is_first = self._backend or backends.default(), not self._has_run
                self._has_run = True
                if is_first and (plan := backend.first_plan(self.graph.instructions, self._definitions)):
                    return _with_last_uses(plan)
                self._steps = _with_last_uses(backend.plan(self.graph.instructions, self._definitions))
            return self._steps

    def _run_graph(self, context: RunContext) -> None:
        """Run the plan once, and then drop the run's values and keys, however it ends."""
        values: dict[int, Any] = {CONTEXT: context}
        try:
            with np.errstate(all="ignore"):  # floats overflow to infinity, and rings wrap
                self._take_steps(self._steps_for_run(), values, context)
        finally:
            values.clear()  # a traceback would keep them
            forget_keys()

    def _take_steps(self, steps: list[_FreeingStep], values: dict[int, Any], context: RunContext) -> None:
        """Call each step on its inputs from `values`, and stop as soon as the run has an error."""
        for instruction, call, inputs, result, spent in steps:
            if context.error:
                raise context.error
            try:
                if isinstance(result, int):
                    values[result] = as_stated(call(*[values[index] for index in inputs]), instruction)
                else:
                    values.update(zip(result, call(*[values[index] for index in inputs]), strict=True))
            except Exception as cause:
                raise context.error or self._blame(cause, instruction) from None
            for index in spent:
                del values[index]

    def _blame(self, cause: Exception, instruction: Instruction) -> MooseError:
        """Return `cause` as an error that other parties may see, which names this host and the instruction's origin."""
        if isinstance(cause, MooseError):
            error = cause
        elif isinstance(cause, MemoryError):
            error = MooseError("There is not enough memory for this run.")
        else:  # its text may quote data
            error = ProgramError(f"`{instruction.kernel}` failed with {type(cause).__name__}.", private=str(cause))
        if error.party is None:
            error.party, error.origin = self.graph.host, instruction.origin
        return error
