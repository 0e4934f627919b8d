"""The jobs that a worker leads, and its progress on any job.

A job waits on the broker, retained, for the first of its hosts. That one launches it over gRPC as a caller would, and
tries again while a party is down. Every host checks the signature and its own policy, and starts a job only once.
"""

from __future__ import annotations

import logging
import threading
import time
from typing import Any, NamedTuple

from moose_runtime import jobs
from moose_runtime.errors import MooseError, RefusedError, ReleaseError
from moose_runtime.graph import Boundary
from moose_runtime.jobs import Order
from moose_runtime.launch import Launcher
from moose_runtime.program import open_graph
from moose_runtime.protos.jobs_pb2 import Submission
from moose_runtime.transport.broker import Broker
from moose_runtime.transport.grpc import rpc
from moose_runtime.worker.broker_session import BrokerSession
from moose_runtime.worker.party import Party
from moose_runtime.worker.permit import REPLAYED

log = logging.getLogger("moose")

_MOST_PENDING = 64
_RETRY_SECONDS = (0.25, 5)
_FAREWELL_SECONDS = 3


class _SubmittedProgram(NamedTuple):
    digest: bytes
    manifest: bytes
    encoded_graphs: dict[str, bytes]
    layouts: dict[str, Boundary]


def _program(order: Order, submission: Submission) -> _SubmittedProgram:
    """Checked here too, or whoever altered a graph on the broker could have the job refused for good."""
    graphs = dict(zip(order.job.hosts, submission.graphs, strict=True))
    for host, graph in graphs.items():
        open_graph(order.job.digest, submission.manifest, host, graph)
    return _SubmittedProgram(order.job.digest, submission.manifest, graphs, dict.fromkeys(graphs, Boundary({}, {})))


class JobTaker:
    def __init__(self, party: Party, broker: Broker, address: str) -> None:
        assert party.credentials
        self._party, self._broker, self._credentials = party, broker, party.credentials
        self._own_address = rpc.own_address(address)
        self._pending: dict[str, threading.Thread] = {}
        self._launchers: dict[str, Launcher] = {}
        self._stopping = threading.Event()
        self._session = BrokerSession(broker, party.name, party.settings.lane, self._take, lambda: not self._pending)
        party.report_job = self._report
        self._session.start()

    @property
    def is_leading(self) -> bool:
        """Whether other hosts may still be at a job, which would fail if this worker left."""
        return any(each.has_started for each in list(self._launchers.values()))

    def stop(self) -> None:
        self._stopping.set()
        for thread in list(self._pending.values()):
            thread.join(_FAREWELL_SECONDS / _MOST_PENDING)
        self._session.stop(_FAREWELL_SECONDS)

    def _report(self, order: Order, state: str, detail: str = "") -> None:
        self._session.report(order.id, order.progress(state, detail, self._credentials()))

    def _take(self, topic: str, payload: bytes) -> None:
        """Anyone may have written it. What is not genuine, or not new, must not change how a job ends."""
        if self._stopping.is_set():
            return
        party, job_id, order = self._party, self._broker.levels(topic)[-1][:32], None
        try:
            submission = Submission.FromString(payload if len(payload) <= jobs.MOST_BYTES else b"")
            found = Order.within(submission.job)
            if (found.id, found.job.hosts[0]) != (job_id, party.name):
                raise RefusedError("The job does not belong on this topic.")
            if job_id in self._pending:
                return
            if known := party.ledger.job(job_id):
                self._report(found, *known)
                raise RefusedError(REPLAYED)
            order = found
            jobs.open_job(submission.job, self._credentials(), self._broker.topic, party.settings.lane)
            program = _program(order, submission)
        except Exception as cause:
            error = cause if isinstance(cause, MooseError) else RefusedError("The job is malformed.")
            party.audit.record("job refused", job=job_id, error=type(error).__name__, reason=error.message)
            if order:
                self._report(order, "ignored", f"{party.name}: {error.message}")
            self._session.clear(topic)
            return
        self._pending[job_id] = threading.Thread(
            target=self._lead, args=(topic, order, submission.job, program), daemon=True
        )
        self._pending[job_id].start()

    def _lead(self, topic: str, order: Order, signed: bytes, program: _SubmittedProgram) -> None:
        about: dict[str, Any] = {"job": order.id, "identity": order.job.signer, "program": program.digest.hex()}
        try:
            self._party.audit.record("job taken", **about)
            self._report(order, "queued")
            if ending := self._attempts(order, signed, program):
                self._party.audit.record(f"job {ending[0]}", **about, reason=ending[1])
                self._report(order, *ending)
                self._party.ledger.end_job(order.id, *ending)
                self._session.clear(topic)
        except MooseError as error:
            log.error("job %s cannot be recorded: %s", order.id, error.message)
        finally:
            self._launchers.pop(order.id, None)
            del self._pending[order.id]

    def _attempts(self, order: Order, signed: bytes, program: _SubmittedProgram) -> tuple[str, str] | None:
        """How the job ended; None if the worker stops first, and so leaves it on the broker."""
        party, job, pause, reason = self._party, order.job, _RETRY_SECONDS[0], ""
        while (left := job.expires - time.time()) > 0:
            addresses = {**party.peers(), party.name: self._own_address}
            workers = {host: addresses.get(host, "") for host in job.hosts}
            launcher = self._launchers[order.id] = Launcher(party.dialer, workers, job=signed, deadline=job.expires)
            try:
                if unknown := workers.keys() - addresses.keys():
                    raise RefusedError(f"The worker's configuration has no address for {min(unknown)[:128]}.")
                if len(self._pending) > _MOST_PENDING and not reason:
                    raise RefusedError(f"The worker has {_MOST_PENDING} jobs waiting already.")
                launcher.run(program, timeout=job.timeout or None)
                return "done", ""
            except MooseError as error:
                detail = f"{error.party or party.name}: {error.message}"
                may_pass = error.retryable or isinstance(error, ReleaseError)  # once the other party has upgraded
                if launcher.has_started or not may_pass:
                    return "failed" if launcher.has_started else "refused", detail
            if detail != reason and time.time() < job.expires:
                self._report(order, "queued", reason := detail)
            if self._stopping.wait(min(pause, left)):
                return None
            pause = min(2 * pause, _RETRY_SECONDS[1])
        return "expired", reason
