"""The least time that a program could take here: its kernels, its bytes over the link's speed, and its rounds."""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from statistics import median
from time import perf_counter, thread_time
from typing import NamedTuple
from unittest import mock

import numpy as np
from threadpoolctl import threadpool_limits
from workloads import PARTIES, client

import moose_py as pm
from moose_runtime.executor import Executor
from moose_runtime.kernels import threads
from moose_runtime.transport.channel import Inbox, Outbox

WARM_UPS = 2  # the first run uploads a program, and the second fuses it


def timed_runs(runtime, job, *arguments, runs: int) -> Iterator[tuple[float, pm.Result]]:
    """The warm-ups first."""
    for _ in range(WARM_UPS + runs):
        began = perf_counter()
        result = runtime.run(job, *arguments)
        yield perf_counter() - began, result


def seconds(runtime, job, *arguments, runs: int) -> float:
    """The median, after the warm-ups."""
    return median([taken for taken, _ in timed_runs(runtime, job, *arguments, runs=runs)][WARM_UPS:])


def _relay(hops: int) -> pm.Computation:
    @pm.computation
    def job(x: pm.Argument(client, pm.int64)):
        for hop in range(hops):
            x = pm.add(x, 1, placement=pm.host_placement(PARTIES[hop % 2]))
        return pm.identity(x, placement=client)

    return job


class Link(NamedTuple):
    seconds_per_round: float
    bytes_per_second: float

    @classmethod
    def measure(cls, runtime: pm.GrpcMooseRuntime) -> "Link":
        """By passing one number, and then 32 MB, back and forth between two workers."""
        short, long = (seconds(runtime, _relay(hops), 0, runs=9) for hops in (2, 202))
        x = np.zeros(4_000_000, np.int64)
        return cls((long - short) / 200, 11 * x.nbytes / seconds(runtime, _relay(10), x, runs=3))


def kernel_seconds(job: pm.Computation, arguments: list[np.ndarray]) -> float:
    """Processor time in graphs, less that in links, on threads: that of the busiest host, or of all over the cores."""
    runtime, spent = pm.LocalMooseRuntime(PARTIES), Counter()

    def timing(owner: type, name: str, sign: int):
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


def floor(job: pm.Computation, arguments: list[np.ndarray], program: pm.Program, link: Link) -> float:
    waiting = program.bytes_sent / link.bytes_per_second + program.rounds * link.seconds_per_round
    return kernel_seconds(job, arguments) + waiting
