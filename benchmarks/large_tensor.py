"""Send a tensor of 2.5 GB, which is past protobuf's limit, from the client to bob and on to carole, who sums it."""

import sys

import numpy as np

import moose_py as pm
from benchmarks.harness import client, worker_memory

bob, carole = map(pm.host_placement, ("bob", "carole"))

COUNT = 2_500_000_000 // 8


@pm.computation
def job(x: pm.Argument(client, pm.int64)):
    x = pm.identity(x, placement=bob)
    with carole:
        return pm.identity(pm.sum(pm.reshape(x, (-1, 1000)), 0), placement=client)


def main() -> bool:
    x = np.arange(COUNT)
    with pm.LocalWorkers() as workers, pm.GrpcMooseRuntime(workers.addresses) as runtime:
        result = runtime.run(job, x)
        right = np.array_equal(result.outputs["output_0"], x.reshape(-1, 1000).sum(0))
        links = ", ".join(f"{a} to {b} {n / 1e9:.1f} GB" for (a, b), n in result.stats.bytes_by_link.items() if n > 1e8)
        verdict = "Right" if right else "Wrong"
        print(f"{verdict}, in {result.stats.seconds:.1f} s: {links}. Peak memory: {worker_memory(workers)}.")
    return right


if __name__ == "__main__":
    sys.exit(not main())
