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
        job = pb.Job(format_version=jobs.FORMAT_VERSION, id=secrets.token_hex(16), cluster=self.broker.topic, lane=lane)
        job.MergeFrom(
            pb.Job(digest=program.digest, hosts=sorted(program.graphs), expires=time.time() + expires, timeout=timeout)
        )
        graphs = [program.encoded_graphs[host] for host in job.hosts]
        submission = pb.Submission(job=sign(job, self.credentials()), manifest=program.manifest, graphs=graphs)
        if submission.ByteSize() > jobs.MOST_BYTES:
            raise RefusedError(f"The job has {submission.ByteSize()} bytes, and the limit is {jobs.MOST_BYTES}.")

        async def publish() -> None:
            async with self.broker.client() as client:
                topic = self.broker.path("jobs", lane, job.hosts[0], job.id)
                await client.publish(topic, submission.SerializeToString(), qos=1, retain=True)

        try:
            with ThreadPoolExecutor(1) as thread:  # since a notebook's own has a loop already
                thread.submit(asyncio.run, publish()).result()
        except aiomqtt.MqttError as error:
            raise self._unreachable(error) from None
        return Job(self, job.id)

    def _event(self, message: aiomqtt.Message) -> Presence | Progress | None:
        """None for what is not as a worker would say it."""
        kind, first, host = self.broker.levels(message.topic.value)
        if kind == "workers" and message.payload in (b"online", b"offline"):
            return Presence(host, first, message.payload.decode())
        with suppress(MooseError):
            signer, said = verify(message.payload, pb.Progress, self.credentials())
            if (kind, said.job, signer, said.format_version) == ("progress", first, host, jobs.FORMAT_VERSION):
                return Progress(said.job, host, said.state, said.detail, said.leads and said.state in jobs.ENDED)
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
                with suppress(Empty):
                    if isinstance(event := heard.get(timeout=0.2), MooseError):
                        raise event
                    if isinstance(event, Presence | Progress):
                        yield event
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
        with closing(self._board.watch(self.id, timeout)) as events:
            for event in events:
                if isinstance(event, Progress):
                    on_progress(event)
                    if event.is_final and event.state != "done":
                        kind = RefusedError if event.state == "refused" else MooseError
                        raise kind(
                            f"The job has {event.state.replace('refused', 'been refused')}. {event.detail}".strip()
                        )
                    if event.is_final:
                        return
        raise CancelledError(f"The job has not ended within {timeout} s. It stays on the broker.")
