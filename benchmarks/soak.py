"""Make 10,000 runs from 8 client processes at once, under TLS and a policy. Exit 1 if any result is wrong."""

import multiprocessing
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np

import moose_py as pm
from benchmarks.harness import PARTIES, client, issue_with_policy, on_shares, print_headings, print_row, worker_memory

CLIENTS, RUNS, STAGES = 8, 10_000, 5


def serve(seed: int, addresses: dict[str, str], certs: Path, turns, results) -> None:
    """Act as one client: make as many runs as `turns` asks for, and report how many were wrong."""
    rng, job = np.random.default_rng(seed), on_shares(lambda x: x * x, pm.int64, [client])
    with pm.GrpcMooseRuntime(addresses, certs=certs) as runtime:
        while count := turns.get():
            rows = rng.integers(-1000, 1000, (count, 100))
            try:
                results.put(sum((runtime.run(job, x).outputs["output_0"] != x * x).any() for x in rows))
            except pm.MooseError as error:
                results.put(str(error))


def main(root: Path) -> int:
    policy = issue_with_policy(root)
    settings = {name: {"policy": policy, "limits": {"runs": 4}} for name in PARTIES}
    context, wrong = multiprocessing.get_context("spawn"), 0
    turns, results = context.Queue(), context.Queue()
    with pm.LocalWorkers(certs=root, storage={name: root / name for name in PARTIES}, settings=settings) as workers:
        for seed in range(CLIENTS):
            context.Process(target=serve, args=(seed, workers.addresses, root, turns, results), daemon=True).start()
        print_headings("Runs", "Wrong", "Runs a second", "Memory of alice, bob, carole")
        for stage in range(1, STAGES + 1):
            began = perf_counter()
            for _ in range(CLIENTS):
                turns.put(RUNS // STAGES // CLIENTS)
            wrong += sum(int(results.get()) for _ in range(CLIENTS))
            rate = RUNS / STAGES / (perf_counter() - began)
            print_row(stage * RUNS // STAGES, wrong, f"{rate:.0f}", worker_memory(workers, "VmRSS"))
    return wrong


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder)) > 0)
