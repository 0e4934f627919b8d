"""Time the save, check, repair and refresh of stored secrets, at a usual size and at ten times that."""

import tempfile
from pathlib import Path

import numpy as np

import moose_py as pm
from benchmarks.harness import client, new_storage, print_headings, print_row, shared, timed, worker_memory
from moose_py.predictors import Cluster

CASES = [(1, 10**6), (1, 10**7), (100, 10), (1000, 10)]  # the number of secrets, and the elements of each


def measure(root: Path, count: int, size: int) -> None:
    """Print the times for `count` secrets of `size` elements, on new workers."""

    @pm.computation
    def save(x: pm.Argument(client, pm.int64)):
        with shared:
            return [pm.save(f"secret{number}", x + number) for number in range(count)]

    @pm.computation
    def load_last():
        return pm.identity(pm.load(f"secret{count - 1}", placement=shared), placement=client)

    x, storage = np.arange(size), new_storage(root)
    with pm.LocalWorkers(storage=storage) as workers, Cluster(workers.addresses) as cluster:
        times = [timed(cluster.run, cluster.compile(save, x), x=x), timed(cluster.storage_faults)]
        for path in Path(storage["bob"]).glob("*.share"):
            path.unlink()
        times += [timed(cluster.repair, "bob"), timed(cluster.refresh)]
        print_row(f"{count:,} of {size:,} elements", *(f"{each:.2f} s" for each, _ in times), worker_memory(workers))
        assert not cluster.storage_faults()
        assert np.array_equal(cluster.run(load_last).outputs["output_0"], x + count - 1)


if __name__ == "__main__":
    print_headings("Secrets", "Save", "Check", "Repair", "Refresh", "Peak memory of alice, bob, carole")
    with tempfile.TemporaryDirectory() as folder:
        for case in CASES:
            measure(Path(folder), *case)
