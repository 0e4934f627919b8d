"""An estimate of a program's time is the sum of three parts: its kernels, its bytes and its rounds.

Each part is measured alone. In a run they overlap, so the sum is no lower bound. A time far above it shows overhead.
"""

import os
import threading
from collections import Counter
from time import thread_time
from typing import NamedTuple
from unittest import mock

import numpy as np
from threadpoolctl import threadpool_limits

import moose_py as pm
from benchmarks.harness import PARTIES, WARM_UPS, client, median_seconds
from moose_runtime.executor import Executor
from moose_runtime.kernels import threads
from moose_runtime.transport.channel import Inbox, Outbox


def _relay(hops: int) -> pm.Computation:
    """Return a computation that passes a value between two workers `hops` times."""

    @pm.computation
    def job(x: pm.Argument(client, pm.int64)):
        for hop in range(hops):
            x = pm.add(x, 1, placement=pm.host_placement(PARTIES[hop % 2]))
        return pm.identity(x, placement=client)

    return job


class LinkSpeed(NamedTuple):
    """The latency and the bandwidth of the link between two workers."""

    seconds_per_round: float
    bytes_per_second: float

    @classmethod
    def measure(cls, runtime: pm.GrpcMooseRuntime) -> "LinkSpeed":
        """Measure by passing one number, and then 32 MB, back and forth."""
        short, long = (median_seconds(runtime, _relay(hops), 0, runs=9) for hops in (2, 202))
        x = np.zeros(4_000_000, np.int64)
        return cls((long - short) / 200, 11 * x.nbytes / median_seconds(runtime, _relay(10), x, runs=3))


def kernel_seconds(job: pm.Computation, arguments: list[np.ndarray]) -> float:
    """Return the processor time of a run on threads, less that of its messages.

    It is that of the busiest host, or that of all hosts divided by the cores if that is more.
    """
    runtime, spent = pm.LocalMooseRuntime(PARTIES), Counter()

    def timing(owner: type, name: str, sign: int):
        """Patch a method to add its processor time, times `sign`, to the calling thread's total."""

        def method(*arguments, real=getattr(owner, name)):  # noqa: B008
            began = thread_time()
            result = real(*arguments)
            spent[threading.current_thread()] += sign * (thread_time() - began)
            return result

        return mock.patch.object(owner, name, method)

    for _ in range(WARM_UPS):
        runtime.run(job, *arguments)
    with (
        timing(Executor, "run", 1),
        timing(Inbox, "receive", -1),
        timing(Outbox, "send", -1),
        threadpool_limits(1),  # or a large product would run on threads that are not timed
        mock.patch.object(threads, "COUNT", 1),
    ):
        runtime.run(job, *arguments)
    return max(*spent.values(), spent.total() / len(os.sched_getaffinity(0)))


def sum_of_parts(job: pm.Computation, arguments: list[np.ndarray], program: pm.Program, link: LinkSpeed) -> float:
    waiting = program.bytes_sent / link.bytes_per_second + program.rounds * link.seconds_per_round
    return kernel_seconds(job, arguments) + waiting
