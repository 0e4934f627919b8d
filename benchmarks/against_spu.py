"""Time moose-py on three worker processes, and SecretFlow SPU on the same workloads in the same run.

Both times are end to end: the client shares the inputs, the parties compute, and the client gets the result.
Each is the median after one warm-up, which takes the compile time.
"""

import argparse
import json
import os
import subprocess
from collections.abc import Callable
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

import moose_py as pm

DTYPE = pm.fixed(26, 18)  # as SPU's FM64


class Workload(NamedTuple):
    shape: tuple[int, ...]
    secret: Callable[..., Any]
    plain: Callable[..., Any]


WORKLOADS = {
    "less": Workload((10**6,), pm.less, np.less),
    "relu": Workload((10**6,), lambda x, y: pm.relu(x), lambda x, y: np.maximum(x, 0)),
    "matmul1000": Workload((1000, 1000), pm.matmul, np.matmul),
}


def time_ours(runtime: pm.GrpcMooseRuntime, workload: Workload, runs: int) -> tuple[float, pm.Stats, float]:
    client = pm.host_placement("client")
    shared = pm.replicated_placement("shared", [pm.host_placement(name) for name in runtime.identities])

    @pm.computation
    def job(x: pm.Argument(client, DTYPE), y: pm.Argument(client, DTYPE)) -> Any:
        with shared:
            result = workload.secret(x, y)
        return pm.identity(result, placement=client)

    # On the dtype's grid, so that the error is the protocol's alone.
    x, y = np.round(np.random.default_rng(0).uniform(-1, 1, (2, *workload.shape)) * 2**18) / 2**18
    seconds = []
    for _ in range(1 + runs):
        began = perf_counter()
        result = runtime.run(job, x, y)
        seconds.append(perf_counter() - began)
    error = np.abs(result.outputs["output_0"].astype(float) - workload.plain(x, y)).max()
    return median(seconds[1:]), result.stats, float(error)


def time_spu(python: str, peer: str, name: str, runs: int) -> dict[str, Any]:
    command, environment = [python, peer, name, f"--runs={runs}"], {**os.environ, "OMP_THREAD_LIMIT": "1"}
    return json.loads(subprocess.check_output(command, env=environment, text=True).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="the path of spu_peer.py")
    parser.add_argument("--peer-python", default="python", help="a Python that has spu==0.9.5")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()

    print("| Workload | moose-py | Rounds | Between workers | Largest error | SPU | Between workers | Speed-up |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    with pm.LocalWorkers() as workers, pm.GrpcMooseRuntime(workers.addresses) as runtime:
        for name, workload in WORKLOADS.items():
            seconds, stats, error = time_ours(runtime, workload, options.runs)
            between = sum(size for link, size in stats.bytes_by_link.items() if "client" not in link)
            cells = [f"`{name}`", f"{seconds:.3f} s", stats.rounds, f"{between / 1e6:.0f} MB", f"{error:.1e}"]
            if options.peer:
                spu = time_spu(options.peer_python, options.peer, name, options.runs)
                theirs = spu["e2e_seconds"]
                cells += [f"{theirs:.2f} s", f"{spu['bytes_sent'] / 1e6:.0f} MB", f"{theirs / seconds:.1f}x"]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
