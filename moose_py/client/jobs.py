"""Putting a job on the broker, and following what the workers say there."""

from __future__ import annotations

import asyncio
import secrets
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import NamedTuple

import aiomqtt

from moose_py.compiler.program import Program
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
from moose_runtime.transport.certificates import Credentials
from moose_runtime.transport.signing import sign, verify

_SILENCE_SECONDS, _UPLOAD_SECONDS = 15, 120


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

    def _unreachable(self, error: Exception) -> UnreachableError:
        return UnreachableError(f"The broker at {self.broker.address} cannot be reached: {error}.")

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

        async def publish() -> None:
            async with self.broker.client() as client:
                notice = order.progress("submitted", "", own)
                await client.publish(self.broker.path("progress", order.id, own.name), notice, qos=1, retain=True)
                topic = self.broker.path("jobs", lane, hosts[0], order.id)
                await client.publish(topic, submission.SerializeToString(), qos=1, retain=True, timeout=_UPLOAD_SECONDS)

        try:
            with ThreadPoolExecutor(1) as thread:  # since a notebook's own has a loop already
                thread.submit(asyncio.run, publish()).result()
        except aiomqtt.MqttError as error:
            raise self._unreachable(error) from None
        return Job(self, order.id)

    def _event(self, message: aiomqtt.Message) -> Presence | Progress | None:
        """None for what is not as a worker would say it, or comes from someone who has no part in the job."""
        kind, first, host = self.broker.levels(message.topic.value)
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

    async def _listen(self, filters: list[str], heard: SimpleQueue[object], stopped: threading.Event) -> None:
        """Only the first connection must succeed."""
        connected = False
        while not stopped.is_set():
            try:
                async with self.broker.client() as client:
                    await client.subscribe([(each, 1) for each in filters])
                    connected = True
                    while not stopped.is_set():
                        with suppress(TimeoutError):
                            heard.put(self._event(await asyncio.wait_for(anext(client.messages), 0.5)))
            except (aiomqtt.MqttError, MooseError) as error:
                if not connected:
                    return heard.put(error if isinstance(error, MooseError) else self._unreachable(error))
                await asyncio.sleep(0.5)
        return None

    def watch(self, job: str | None = None, seconds: float | None = None) -> Generator[Presence | Progress, None, None]:
        """The state of things, and then each change: of one job, or of all jobs and workers."""
        with closing(self.events(job, seconds)) as events:
            yield from filter(None, events)

    def events(self, job: str | None, seconds: float | None) -> Generator[Presence | Progress | None, None, None]:
        """As `watch`, with a None now and then while nothing happens."""
        if job is not None and not jobs.ID.fullmatch(job):
            raise InputError(f"A job's id has 32 hexadecimal digits, unlike {job!r:.80}.")
        filters = [
            self.broker.path("progress", job or ANY, ANY),
            *([] if job else [self.broker.path("workers", ANY, ANY)]),
        ]
        heard, stopped = SimpleQueue[object](), threading.Event()
        threading.Thread(target=lambda: asyncio.run(self._listen(filters, heard, stopped)), daemon=True).start()
        deadline = None if seconds is None else time.monotonic() + seconds
        try:
            while deadline is None or time.monotonic() < deadline:
                event = None
                with suppress(Empty):
                    if isinstance(event := heard.get(timeout=0.2), MooseError):
                        raise event
                yield event if isinstance(event, Presence | Progress) else None
        finally:
            stopped.set()


@dataclass(frozen=True)
class Job:
    _board: Board
    id: str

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
                    what = (
                        "The job's time to start is over, with no word that it did" if heard else "There is no such job"
                    )
                    raise UnreachableError(f"{what} on the broker at {self._board.broker.address}.")
        raise CancelledError(f"The job has not ended within {timeout} s. It stays on the broker.")
