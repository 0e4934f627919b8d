"""Putting a job on the broker, and following what the workers say there."""

from __future__ import annotations

import logging
import secrets
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import NamedTuple

from moose_py.artifacts.program import Program
from moose_runtime import jobs
from moose_runtime.config import SECONDS
from moose_runtime.errors import (
    CancelledError,
    ConfigurationError,
    InputError,
    MooseError,
    RefusedError,
    UnreachableError,
)
from moose_runtime.protos import jobs_pb2 as pb
from moose_runtime.transport.broker import ANY, Broker
from moose_runtime.transport.mqtt import UNREPORTED_REFUSALS, MqttConnection, MqttMessage
from moose_runtime.transport.tls.certificates import Credentials
from moose_runtime.transport.tls.signing import sign, verify

log = logging.getLogger("moose")

_SILENCE_SECONDS = 15
_NOTICE_SECONDS = 3  # after which a watcher is told that nothing has come


class Presence(NamedTuple):
    host: str
    lane: str
    state: str  # online or offline


class Progress(NamedTuple):
    job: str
    host: str
    state: str
    detail: str
    is_final: bool  # whether it says how the whole job ended
    expires: float


@dataclass(frozen=True)
class Board:
    """One identity's use of a broker."""

    broker: Broker
    credentials: Callable[[], Credentials]

    def submit(self, program: Program, lane: int, expires: float, timeout: float | None) -> Job:
        if any(each.arguments or each.outputs for each in program.layouts.values()):
            raise InputError("A job has no client to give arguments or take outputs. Use `load` and `save`.")
        if not (SECONDS.accepts(expires) and 0 < expires <= jobs.MOST_SECONDS):
            raise ConfigurationError(f"A job expires after 1 to {jobs.MOST_SECONDS} seconds, not {expires!r}.")
        own, hosts = self.credentials(), sorted(program.graphs)
        job = pb.Job(format_version=jobs.FORMAT_VERSION, nonce=secrets.token_bytes(16), signer=own.name, hosts=hosts)
        job.cluster, job.lane, job.digest = self.broker.topic, lane, program.digest
        job.expires, job.timeout = time.time() + expires, timeout or 0
        graphs = [program.encoded_graphs[host] for host in hosts]
        submission = pb.Submission(job=sign(job, own), manifest=program.manifest, graphs=graphs)
        order = jobs.Order.within(submission.job)
        if submission.ByteSize() > jobs.MOST_BYTES:
            raise RefusedError(f"The job has {submission.ByteSize()} bytes, and the limit is {jobs.MOST_BYTES}.")
        job_topic, payload = self.broker.path("jobs", lane, hosts[0], order.id), submission.SerializeToString()
        notice_topic = self.broker.path("progress", order.id, own.name)
        with MqttConnection(self.broker) as connection:
            if not connection.reports_refusals:
                log.warning(UNREPORTED_REFUSALS, self.broker.address)
            connection.check_size(job_topic, payload)
            # The notice goes first, so that no job runs whose submission has failed.
            try:
                connection.publish(notice_topic, order.progress("submitted", "", own))
            except RefusedError as error:  # the job itself does not need the notice
                log.warning("%s The job will not show until its first host has taken it.", error.message)
            try:
                connection.publish(job_topic, payload)
            except RefusedError:
                with suppress(RefusedError):
                    connection.publish(notice_topic, b"")
                raise
        return Job(self, order.id)

    def _event(self, message: MqttMessage) -> Presence | Progress | None:
        """None for what is not as a worker would say it, or comes from someone who has no part in the job."""
        kind, first, host = self.broker.levels(message.topic)
        if kind == "workers" and message.payload in (b"online", b"offline"):
            return Presence(host, first, message.payload.decode())
        with suppress(MooseError):
            signer, said = verify(message.payload, pb.Progress, self.credentials())
            job = (order := jobs.Order.of(said.job)).job
            may_speak = signer == job.signer if said.state == "submitted" else signer in job.hosts
            if may_speak and (kind, order.id, signer, said.format_version) == (
                "progress",
                first,
                host,
                jobs.FORMAT_VERSION,
            ):
                is_final = signer == job.hosts[0] and said.state in jobs.ENDED
                return Progress(order.id, host, said.state, said.detail, is_final, job.expires)
        return None

    def _listen(
        self, topics: str, if_empty: str, heard: SimpleQueue[MqttMessage | MooseError], stopped: threading.Event
    ) -> None:
        """Pass on what comes. The first connection must succeed, and after that only a refusal ends it."""
        has_connected = is_connected = False
        while not stopped.is_set():
            try:
                with MqttConnection(self.broker) as connection:
                    connection.subscribe(topics)
                    # Mosquitto accepts a subscription that its access list denies, and then delivers nothing.
                    is_empty = if_empty and not has_connected and not connection.has_message_within(_NOTICE_SECONDS)
                    if is_empty and not stopped.is_set():
                        log.warning("%s, or the broker does not let this client read %s.", if_empty, topics)
                    has_connected = is_connected = True
                    while not stopped.is_set():
                        if message := connection.receive(0.5):
                            heard.put(message)
            except MooseError as error:
                if not (has_connected and error.retryable):
                    heard.put(error)
                    return
                if is_connected and not stopped.is_set():
                    log.warning("%s Trying again.", error.message)
                is_connected = False
                stopped.wait(0.5)

    def watch(self, job: str | None = None, seconds: float | None = None) -> Generator[Presence | Progress, None, None]:
        """The state of things, and then each change: of one job, or of all jobs and workers."""
        with closing(self.events(job, seconds)) as events:
            yield from filter(None, events)

    def events(self, job: str | None, seconds: float | None) -> Generator[Presence | Progress | None, None, None]:
        """As `watch`, with a None now and then while nothing happens."""
        if job is not None and not jobs.ID.fullmatch(job):
            raise InputError(f"A job's id has 32 hexadecimal digits, unlike {job!r:.80}.")
        filters = {self.broker.path("progress", job, ANY): ""}
        if job is None:
            filters = {
                self.broker.path("workers", ANY, ANY): "No worker has announced itself",
                self.broker.path("progress", ANY, ANY): "No job has been submitted",
            }
        heard, stopped = SimpleQueue[MqttMessage | MooseError](), threading.Event()
        # A broker queues only so many messages for a connection, so the workers do not share one with the jobs.
        for topics, if_empty in filters.items():
            threading.Thread(target=self._listen, args=(topics, if_empty, heard, stopped), daemon=True).start()
        deadline = None if seconds is None else time.monotonic() + seconds
        try:
            while deadline is None or time.monotonic() < deadline:
                message = None
                with suppress(Empty):
                    message = heard.get(timeout=0.2)
                if isinstance(message, MooseError):
                    raise message
                yield self._event(message) if message else None
        finally:
            stopped.set()


@dataclass(frozen=True)
class Job:
    _board: Board
    id: str

    def _silence(self, is_known: bool) -> UnreachableError:
        broker = self._board.broker
        if is_known:
            return UnreachableError(
                f"The job's time to start is over, with no word that it did on the broker at {broker.address}."
            )
        return UnreachableError(
            f"There is no such job on the broker at {broker.address}, or its access list does not let this client "
            f"read {broker.path('progress', self.id, ANY)}."
        )

    def wait(
        self, timeout: float | None = None, on_progress: Callable[[Progress], object] = lambda event: None
    ) -> None:
        """Until the job has ended. If it is not done, the error says why."""
        give_up, has_run, heard = time.time() + _SILENCE_SECONDS, False, set[Progress]()
        with closing(self._board.events(self.id, timeout)) as events:
            for event in events:
                if isinstance(event, Progress) and event not in heard:
                    heard.add(event)
                    on_progress(event)
                    if event.is_final and event.state == "done":
                        return
                    if event.is_final:
                        kind = RefusedError if event.state == "refused" else MooseError
                        state = event.state.replace("refused", "been refused")
                        raise kind(f"The job has {state}. {event.detail}".strip())
                    give_up, has_run = (
                        event.expires + _SILENCE_SECONDS,
                        has_run or event.state in ("running", *jobs.ENDED),
                    )
                if time.time() > give_up and not has_run:
                    raise self._silence(bool(heard))
        raise CancelledError(f"The job has not ended within {timeout} s. It stays on the broker.")
