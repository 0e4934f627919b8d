"""A worker's connection to the broker: its presence, the jobs that it leads, and its progress on any job.

A job waits on the broker, retained, for the first of its hosts. That one launches it over gRPC as a caller would, and
tries again while a party is down. Every host checks the signature and its own policy, and starts a job only once.
"""

from __future__ import annotations

import asyncio
import logging
import threading
import time
from collections import deque
from typing import Any, NamedTuple

import aiomqtt

from moose_runtime import jobs
from moose_runtime.errors import MooseError, RefusedError
from moose_runtime.graph import Boundary
from moose_runtime.jobs import Order
from moose_runtime.launch import Launcher
from moose_runtime.program import open_graph
from moose_runtime.protos.jobs_pb2 import Submission
from moose_runtime.transport import rpc
from moose_runtime.transport.broker import ANY, Broker
from moose_runtime.worker.party import Party
from moose_runtime.worker.permit import REPLAYED

log = logging.getLogger("moose")

_MOST_PENDING = 64
_MOST_UNSENT, _MOST_REPEATED = 4096, 256
_RETRY_SECONDS = (0.25, 5)
_FAREWELL_SECONDS = 3


class _Program(NamedTuple):
    digest: bytes
    manifest: bytes
    encoded_graphs: dict[str, bytes]
    layouts: dict[str, Boundary]


def _program(order: Order, submission: Submission) -> _Program:
    """Checked here too, or whoever altered a graph on the broker could have the job refused for good."""
    graphs = dict(zip(order.job.hosts, submission.graphs, strict=True))
    for host, graph in graphs.items():
        open_graph(order.job.digest, submission.manifest, host, graph)
    return _Program(order.job.digest, submission.manifest, graphs, dict.fromkeys(graphs, Boundary({}, {})))


class JobTaker:
    def __init__(self, party: Party, broker: Broker, address: str) -> None:
        assert party.credentials
        self._party, self._broker, self._credentials = party, broker, party.credentials
        host, port = rpc.split_address(address)
        self._own_address = f"{ {'0.0.0.0': '127.0.0.1', '[::]': '[::1]'}.get(host, host) }:{port}"
        self._presence = broker.path("workers", party.settings.lane, party.name)
        self._pending: dict[str, threading.Thread] = {}
        self._unsent: dict[str, bytes] = {}  # by topic; all are retained, so only the latest of each matters
        self._said: deque[tuple[str, bytes]] = deque(maxlen=_MOST_REPEATED)  # for a broker that has forgotten
        self._launchers: dict[str, Launcher] = {}
        self._stopping = threading.Event()
        self._loop, self._news = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=[self._stay()], daemon=True)
        party.report_job = self._report
        self._thread.start()

    @property
    def is_leading(self) -> bool:
        """Whether other hosts may still be at a job, which would fail if this worker left."""
        return any(each.has_started for each in list(self._launchers.values()))

    def stop(self) -> None:
        self._stopping.set()
        for thread in list(self._pending.values()):
            thread.join(_FAREWELL_SECONDS / _MOST_PENDING)
        self._publish(self._presence, b"offline")
        self._thread.join(_FAREWELL_SECONDS)

    def _publish(self, topic: str, payload: bytes) -> None:
        """From any thread. It is sent when the broker can be reached."""

        def add() -> None:
            self._unsent.pop(topic, None)
            self._unsent[topic] = payload
            if len(self._unsent) > _MOST_UNSENT:
                del self._unsent[next(iter(self._unsent))]
            self._news.set()

        self._loop.call_soon_threadsafe(add)

    def _report(self, order: Order, state: str, detail: str = "") -> None:
        topic = self._broker.path("progress", order.id, self._party.name)
        self._publish(topic, said := order.progress(state, detail, self._credentials()))
        self._said.append((topic, said))

    async def _stay(self) -> None:
        """Connected, for as long as the worker runs."""
        will, complained = aiomqtt.Will(self._presence, b"offline", qos=1, retain=True), False
        while not self._stopping.is_set():
            try:
                async with self._broker.client(will=will) as client:
                    complained = False
                    await client.subscribe(
                        self._broker.path("jobs", self._party.settings.lane, self._party.name, ANY), 1
                    )
                    await client.publish(self._presence, b"online", qos=1, retain=True)
                    self._unsent = dict(list(self._said)) | self._unsent
                    log.info("connected to the broker at %s", self._broker.address)
                    return await self._converse(client)
            except (aiomqtt.MqttError, MooseError) as error:
                log.log(logging.DEBUG if complained else logging.WARNING, "the broker cannot be reached: %s", error)
                complained = True
                await asyncio.sleep(1)
        return None

    async def _converse(self, client: aiomqtt.Client) -> None:
        tasks = [asyncio.create_task(each) for each in (self._send(client), self._receive(client))]
        done, others = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await asyncio.gather(*done)

    async def _send(self, client: aiomqtt.Client) -> None:
        """Until it has said that the worker is offline."""
        while True:
            self._news.clear()
            for topic, payload in list(self._unsent.items()):
                await client.publish(topic, payload, qos=1, retain=True)
                if self._unsent.get(topic) is payload:
                    del self._unsent[topic]
                if topic == self._presence:
                    return
            await self._news.wait()

    async def _receive(self, client: aiomqtt.Client) -> None:
        async for message in client.messages:
            if isinstance(message.payload, bytes) and message.payload and not self._stopping.is_set():
                self._take(message.topic.value, message.payload)

    def _take(self, topic: str, payload: bytes) -> None:
        """Anyone may have written it. What is not genuine, or not new, must not change how a job ends."""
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
            self._publish(topic, b"")
            return
        self._pending[job_id] = threading.Thread(
            target=self._lead, args=(topic, order, submission.job, program), daemon=True
        )
        self._pending[job_id].start()

    def _lead(self, topic: str, order: Order, signed: bytes, program: _Program) -> None:
        about: dict[str, Any] = {"job": order.id, "identity": order.job.signer, "program": program.digest.hex()}
        try:
            self._party.audit.record("job taken", **about)
            self._report(order, "queued")
            if ending := self._attempts(order, signed, program):
                self._party.audit.record(f"job {ending[0]}", **about, reason=ending[1])
                self._report(order, *ending)
                self._party.ledger.end_job(order.id, *ending)
                self._publish(topic, b"")
        except MooseError as error:
            log.error("job %s cannot be recorded: %s", order.id, error.message)
        finally:
            self._launchers.pop(order.id, None)
            del self._pending[order.id]

    def _attempts(self, order: Order, signed: bytes, program: _Program) -> tuple[str, str] | None:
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
                if launcher.has_started or not error.retryable:
                    return "failed" if launcher.has_started else "refused", detail
            if detail != reason and time.time() < job.expires:
                self._report(order, "queued", reason := detail)
            if self._stopping.wait(min(pause, left)):
                return None
            pause = min(2 * pause, _RETRY_SECONDS[1])
        return "expired", reason
