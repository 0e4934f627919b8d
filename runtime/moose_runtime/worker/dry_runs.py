"""The worker's answer to a dry run: all that would stop the run here, where a real one would name only the first.

A caller hears which of its own rights are missing, for what it says that the run needs. It hears of the storage only if
this worker would start the run, and then only what the graph under the approved digest would fail on. So the worker
decodes no graph, and reads no file, that it would not for a real run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import grpc

from moose_runtime.errors import MooseError, ProgramError, RefusedError
from moose_runtime.protos.worker_pb2 import DryRunReply, DryRunRequest, Needs
from moose_runtime.storage_checks import storage_faults
from moose_runtime.transport.grpc import rpc
from moose_runtime.worker.party import Party
from moose_runtime.worker.permit import Permit
from moose_runtime.worker.policy import Rights
from moose_runtime.worker.programs import ProgramCache
from moose_runtime.worker.run import peer_addresses

_MOST_PROBLEMS = 1000  # so that the reply fits one message

Check = Callable[[], object]


def _failures(checks: Iterator[Check]) -> Iterator[MooseError]:
    for check in checks:
        try:
            check()
        except MooseError as error:
            yield error


class _DryRunChecks:
    def __init__(self, party: Party, requests: Iterator[DryRunRequest], call: grpc.ServicerContext) -> None:
        """Raises an error if the caller or its question is refused outright."""
        self._party, self._requests, self._call, self._permit = party, requests, call, Permit(party)
        self._permit.check_caller(identity := party.identity(call))
        self._question = next(requests, DryRunRequest()).question
        self.launch = launch = self._question.launch
        party.check_release(launch.release)
        party.check_name(launch.host)
        party.admission.check_open()
        if launch.job or launch.HasField("repair"):
            raise ProgramError("A job or a repair has no dry run.")
        self.rights, self.extent = party.rights(identity), DryRunReply.RIGHTS

    def checks_of_rights(self) -> Iterator[Check]:
        launch, rights, needs = self.launch, self.rights, self._question.needs
        if launch.digest:
            yield self._check_launch
        if launch.model.name:
            yield from self._checks_of_grant(rights, launch.model.name, needs)
            return
        yield rights.check_runs_programs
        if needs.acts_for_host:
            yield partial(rights.check_arguments_and_outputs, launch.host)
        for verb, keys in (("load", needs.loads), ("save", needs.saves)):
            yield from (partial(rights.check_key, verb, key, self._party.folder) for key in keys)

    def _check_launch(self) -> None:
        """The approval is looked up only for a caller that may run programs, or score with a version that is here."""
        model = self.launch.model.name
        may_run = self.rights.grant(model) is not None if model else self.rights.programs is not None
        try:
            self._permit.check_launch(self.launch)
        except RefusedError:
            if may_run:
                self.extent = DryRunReply.APPROVAL
            raise
        self.extent = DryRunReply.APPROVAL

    def _checks_of_grant(self, rights: Rights, model: str, needs: Needs) -> Iterator[Check]:
        yield partial(rights.check_sees, model)
        if (grant := rights.grant(model)) and needs.scores:
            yield partial(rights.check_more_than_labels, model)
        if grant and grant.rows is not None:
            yield partial(self._party.ledger.use_rows, rights.identity, model, needs.rows, grant.rows, trial=True)

    def _graph_bytes(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size and (piece := next(self._requests, DryRunRequest()).data):
            data += piece
        return bytes(data)

    def faults_of_graph(self, programs: ProgramCache) -> list[MooseError]:
        """Take the steps of a real run up to its start, and then check what it would load and save."""
        party, launch, admission = self._party, self.launch, self._party.admission
        executor = programs.get(launch.digest) or programs.open(
            launch.digest, self._question.upload, party.settings, self._graph_bytes
        )
        self._permit.check_graph(executor)
        peers = sorted((executor.senders | executor.receivers) - {launch.caller_host})
        faults = list(_failures(partial(peer_addresses, party, launch, {peer}) for peer in peers))
        ticket = admission.queue(executor.peak_bytes, waits=True)  # since the files take memory, as in a run

        def leave_queue() -> None:
            if ticket not in admission.running:  # or it keeps its place until it has stopped reading
                admission.leave(ticket)

        try:
            if not self._call.add_callback(leave_queue):  # the call has ended already
                leave_queue()
            admission.wait(ticket)
            keys = [] if launch.model.name else [key for verb, key in executor.keys if verb == "load"]
            self.record("dry run reads", vital=True, keys=keys or None)
            faults += islice(storage_faults(executor.graph, self._permit.storage), _MOST_PROBLEMS + 1)
            self.extent = DryRunReply.GRAPH
            return faults
        finally:
            admission.leave(ticket)

    def record(self, event: str, **details: Any) -> None:
        program, model = self.launch.digest[:32].hex(), self.launch.model.name[:64]
        self._party.audit.record(event, identity=self.rights.identity, program=program, model=model, **details)


def answer(
    party: Party, programs: ProgramCache, requests: Iterator[DryRunRequest], call: grpc.ServicerContext
) -> DryRunReply:
    problems = list[MooseError]()
    try:
        dry_run = _DryRunChecks(party, requests, call)
    except MooseError as error:
        party.audit.record("dry run refused", error=type(error).__name__, reason=error.message)
        return DryRunReply(problems=[rpc.to_failure(error)])
    try:
        problems += islice(_failures(dry_run.checks_of_rights()), _MOST_PROBLEMS + 1)
        if dry_run.launch.digest and not problems:
            problems += dry_run.faults_of_graph(programs)
    except MooseError as error:
        problems.append(error)
    except Exception as cause:  # its text may quote data
        problems.append(MooseError(f"{type(cause).__name__} in the worker."))
    dry_run.record("dry run", problems=len(problems), reason=problems[0].message if problems else None)
    return DryRunReply(
        problems=map(rpc.to_failure, problems[:_MOST_PROBLEMS]),
        extent=dry_run.extent,
        describes=dry_run.rights.acts_for_host,
        has_more=len(problems) > _MOST_PROBLEMS,
    )
