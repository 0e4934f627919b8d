"""The least time that a program could take here: its kernels, its bytes over the link's speed, and its rounds."""

import os
from collections import Counter
from statistics import median
from time import perf_counter, thread_time
from typing import NamedTuple

import numpy as np
from workloads import PARTIES, client

import moose_py as pm

WARM_UPS = 2  # the first run uploads a program, and the second fuses it


def seconds(runtime, job, *arguments, runs: int, warm_ups: int = WARM_UPS) -> float:
    """The median, after the warm-ups."""
    times = []
    for _ in range(warm_ups + runs):
        began = perf_counter()
        runtime.run(job, *arguments)
        times.append(perf_counter() - began)
    return median(times[warm_ups:])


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
    """Processor time in kernels, on threads of this process: that of the busiest host, or of all over the cores."""
    runtime, spent = pm.LocalMooseRuntime(PARTIES), Counter()
    program = runtime.compile(job, *arguments)

    def timed(kernel, host):
        def run(*inputs):
            began = thread_time()
            result = kernel(*inputs)
            spent[host] += thread_time() - began
            return result

        return kernel and run

    for _ in range(WARM_UPS):
        runtime.run(job, *arguments)
    for host in program.graphs:
        executor = runtime._executor(program, host)
        executor._steps = [step._replace(call=timed(step.call, host)) for step in executor._steps]
    runtime.run(job, *arguments)
    return max(*spent.values(), spent.total() / len(os.sched_getaffinity(0)))


def floor(job: pm.Computation, arguments: list[np.ndarray], program: pm.Program, link: Link) -> float:
    waiting = program.bytes_sent / link.bytes_per_second + program.rounds * link.seconds_per_round
    return kernel_seconds(job, arguments) + waiting
