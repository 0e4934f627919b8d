"""Measure what privacy costs: the time to verify a program as it grows, and the guards on a caller's input."""

import argparse
import statistics
import tracemalloc
from dataclasses import replace
from functools import partial

import numpy as np

import moose_py as pm
from benchmarks.harness import client, median_seconds, on_shares, print_headings, print_row, timed
from benchmarks.workloads import workload
from moose_py.artifacts.program import compile_program

FIXED = pm.fixed(26, 18)
alice = pm.host_placement("alice")


def sigmoids(count: int) -> pm.Computation:
    """Return a chain of `count` sigmoids."""

    def chain(x: pm.Tensor) -> pm.Tensor:
        for _ in range(count):
            x = pm.sigmoid(x)
        return x

    return on_shares(chain, FIXED, [client])


def owners(count: int) -> pm.Computation:
    """Return a sum of secrets from `count` owners who are not parties."""
    return on_shares(lambda *xs: sum(xs[1:], xs[0]), FIXED, [pm.host_placement(f"owner{n}") for n in range(count)])


def unchecked_copy(program: pm.Program) -> pm.Program:
    """Return an equal program of which nothing has been verified, since programs and graphs remember that."""
    return replace(program, graphs={host: replace(graph) for host, graph in program.graphs.items()})


def verification() -> None:
    """Print the time and the memory to verify programs of two sizes."""
    print_headings("Program", "Instructions", "Compile", "Verify", "Memory to verify")
    cases = [(f"A chain of {count} sigmoids", sigmoids(count)) for count in (40, 400)]
    cases += [(f"A sum over {count} outside owners", owners(count)) for count in (40, 400)]
    for title, computation in cases:
        compiling, program = timed(pm.compile, computation, dict.fromkeys(computation.arguments, np.zeros(100)))
        verifying = statistics.median(timed(unchecked_copy(program).verify)[0] for _ in range(3))
        tracemalloc.start()
        program.verify()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        size = sum(len(graph.instructions) for graph in program.graphs.values())
        print_row(title, f"{size:,}", f"{compiling:.2f} s", f"{verifying:.2f} s", f"{peak / 1e6:.0f} MB")


def guards() -> None:
    """Print the costs of some workloads without guards and with them."""
    print_headings("Workload", "Rounds", "MB", "Time, ms")
    with pm.LocalWorkers() as workers, pm.GrpcMooseRuntime(workers.addresses, local=client) as runtime:
        for name in ("matmul1", "mlp1", "mlp128", "logreg", "mul"):
            function, arrays, _ = workload(name)
            computation = on_shares(partial(function, pm), FIXED, [client, *[alice] * (len(arrays) - 1)])
            guarded = runtime.compile(computation, *arrays)
            programs = [compile_program(guarded.logical, guarded.target, guard_outsiders=False), guarded]
            arguments = dict(zip(computation.arguments, arrays, strict=True))
            seconds = [median_seconds(runtime, each, runs=15, **arguments) for each in programs]
            rounds = " / ".join(str(each.rounds) for each in programs)
            traffic = " / ".join(f"{each.bytes_sent / 1e6:.3g}" for each in programs)
            times = " / ".join(f"{1000 * each:.1f}" for each in seconds)
            print_row(f"`{name}`", rounds, traffic, times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("verification", "guards"))
    only = parser.parse_args().only
    for measure in (verification, guards):
        if only in (None, measure.__name__):
            measure()
