"""10,000 runs from 8 client processes at once, under TLS and a policy. Exits 1 if any result is wrong."""

import multiprocessing
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np
from memory import megabytes

import moose_py as pm
from moose_runtime.transport.tls.certificates import issue

PARTIES, CLIENTS, RUNS, STAGES = ("alice", "bob", "carole"), 8, 10_000, 5

client = pm.host_placement("client")
rep = pm.replicated_placement("rep", list(map(pm.host_placement, PARTIES)))


@pm.computation
def job(x: pm.Argument(client, pm.int64)):
    with rep:
        return pm.identity(x * x, placement=client)


def serve(seed: int, addresses: dict[str, str], certs: Path, turns, results) -> None:
    rng = np.random.default_rng(seed)
    with pm.GrpcMooseRuntime(addresses, certs=certs) as runtime:
        while count := turns.get():
            rows = rng.integers(-1000, 1000, (count, 100))
            try:
                results.put(sum((runtime.run(job, x).outputs["output_0"] != x * x).any() for x in rows))
            except pm.MooseError as error:
                results.put(str(error))


def main(root: Path) -> int:
    issue(root, [*PARTIES, "client"])
    (root / "policy.toml").write_text('version = 1\n[identities.client]\nprograms = "any"')
    settings = {name: {"policy": root / "policy.toml", "limits": {"runs": 4}} for name in PARTIES}
    context, wrong = multiprocessing.get_context("spawn"), 0
    turns, results = context.Queue(), context.Queue()
    with pm.LocalWorkers(certs=root, storage={name: root / name for name in PARTIES}, settings=settings) as workers:
        for seed in range(CLIENTS):
            context.Process(target=serve, args=(seed, workers.addresses, root, turns, results), daemon=True).start()
        print("| Runs | Wrong | Runs a second | Memory of alice, bob, carole |\n|--:|--:|--:|--:|")
        for stage in range(1, STAGES + 1):
            began = perf_counter()
            for _ in range(CLIENTS):
                turns.put(RUNS // STAGES // CLIENTS)
            wrong += sum(int(results.get()) for _ in range(CLIENTS))
            rate = RUNS / STAGES / (perf_counter() - began)
            memory = ", ".join(f"{megabytes(pid, 'VmRSS'):.0f}" for pid in workers.pids.values())
            print(f"| {stage * RUNS // STAGES} | {wrong} | {rate:.0f} | {memory} MB |", flush=True)
    return wrong


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder)) > 0)
