"""What privacy costs: the time to verify a program as it grows, and the guards on a caller's input."""

import argparse
import inspect
import statistics
import tracemalloc
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import perf_counter

import numpy as np
from workloads import PARTIES, client, shared, workload

import moose_py as pm
from moose_py.artifacts.program import compile_program
from moose_py.ir.placements import Placement

FIXED = pm.fixed(26, 18)
alice = pm.host_placement("alice")


def timed(action: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        began = perf_counter()
        action()
        times.append(perf_counter() - began)
    return statistics.median(times)


def with_owners(function: Callable[..., pm.Tensor], owners: list[Placement]) -> pm.Computation:
    def job(**operands: pm.Tensor) -> pm.Tensor:
        with shared:
            return pm.identity(function(*operands.values()), placement=client)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [
        inspect.Parameter(f"x{n}", kind, annotation=pm.Argument(each, FIXED)) for n, each in enumerate(owners)
    ]
    job.__signature__ = inspect.Signature(parameters)
    return pm.computation(job)


def sigmoids(count: int) -> pm.Computation:
    def chain(x: pm.Tensor) -> pm.Tensor:
        for _ in range(count):
            x = pm.sigmoid(x)
        return x

    return with_owners(chain, [client])


def owners(count: int) -> pm.Computation:
    return with_owners(lambda *xs: sum(xs[1:], xs[0]), [pm.host_placement(f"owner{n}") for n in range(count)])


def verification() -> None:
    print("| Program | Instructions | Compile | Verify | Memory to verify |\n|---|--:|--:|--:|--:|")
    cases = [(f"A chain of {count} sigmoids", sigmoids(count)) for count in (40, 400)]
    cases += [(f"A sum over {count} outside owners", owners(count)) for count in (40, 400)]
    for title, computation in cases:
        began = perf_counter()
        program = pm.compile(computation, dict.fromkeys(computation.arguments, np.zeros(100)))
        compiling, verifying = perf_counter() - began, timed(lambda program=program: replace(program).verify(), 3)
        tracemalloc.start()
        program.verify()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        size = sum(len(graph.instructions) for graph in program.graphs.values())
        print(f"| {title} | {size:,} | {compiling:.2f} s | {verifying:.2f} s | {peak / 1e6:.0f} MB |", flush=True)


def guards() -> None:
    print("| Workload | Rounds | MB | Time, ms |\n|---|--:|--:|--:|")
    with pm.LocalWorkers() as workers, pm.GrpcMooseRuntime(workers.addresses, local=client) as runtime:
        assert tuple(workers.addresses) == PARTIES
        for name in ("matmul1", "mlp1", "mlp128", "logreg", "mul"):
            function, arrays, _ = workload(name)
            computation = with_owners(partial(function, pm), [client, *[alice] * (len(arrays) - 1)])
            arguments = dict(zip(computation.arguments, arrays, strict=True))
            guarded = runtime.compile(computation, **arguments)
            programs = [compile_program(guarded.logical, guarded.target, guard_outsiders=False), guarded]
            runs = [partial(runtime.run, program, **arguments) for program in programs]
            for run in runs:
                timed(run, 2)  # the first run uploads the program, and the second fuses it
            rounds = " / ".join(str(each.rounds) for each in programs)
            traffic = " / ".join(f"{each.bytes_sent / 1e6:.3g}" for each in programs)
            times = " / ".join(f"{1000 * timed(run, 15):.1f}" for run in runs)
            print(f"| `{name}` | {rounds} | {traffic} | {times} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("verification", "guards"))
    only = parser.parse_args().only
    for measure in (verification, guards):
        if only in (None, measure.__name__):
            measure()
