"""The workloads that Moose has published times for, in the 128-bit ring; and one row through a deployed model."""

import tempfile
from statistics import median
from time import perf_counter

import numpy as np
from floor import seconds
from workloads import PARTIES, Workload, sigmoid

import moose_py as pm

DTYPE = pm.fixed(24, 40)


def chained(count: int):
    def function(xp, x, y):
        for _ in range(count):
            x = x @ y
        return x

    return function


def training(xp, x, y):
    """Gradient descent on a logistic regression, a step for each batch."""
    w = 0 * x[0, 0]
    for rows, labels in zip(x, y, strict=True):
        w = w - (sigmoid(xp, rows @ w) - labels) @ rows * (0.1 / len(rows))
    return w


def tasks(rng: np.random.Generator):
    def matrices(*shape: int) -> np.ndarray:
        return np.linalg.qr(rng.normal(size=shape))[0]

    for size in (1, 10, 100, 1000):
        yield f"One product, {size}x{size}", Workload(chained(1), [matrices(size, size), matrices(size, size)])
    for size in (1, 10, 100):
        yield f"A chain of 100, {size}x{size}", Workload(chained(100), [matrices(size, size), matrices(size, size)])
        yield (
            f"A batch of 100, {size}x{size}",
            Workload(chained(1), [matrices(100, size, size), matrices(100, size, size)]),
        )
    for batch in (128, 512, 1024, 2048):
        x = rng.normal(size=(10, batch, 100))
        yield f"Ten steps of training, batch {batch}", Workload(training, [x, (x.sum(2) > 0).astype(float)])


def one_row(cluster: pm.predictors.Cluster, rng: np.random.Generator) -> float:
    x = rng.normal(size=(200, 100))
    cluster.deploy(pm.predictors.LinearClassifier(rng.normal(0, 0.1, 100), 0.5), "logreg", sample=x, batch_sizes=[1])
    model, times = cluster.model("logreg"), []
    for row in x:
        began = perf_counter()
        model.predict(row[None])
        times.append(perf_counter() - began)
    return median(times[1:])


def main(root: str) -> None:
    rng, storage = np.random.default_rng(0), {name: tempfile.mkdtemp(dir=root) for name in PARTIES}
    with pm.LocalWorkers(storage=storage) as workers, pm.predictors.Cluster(workers.addresses) as cluster:
        print(f"One row through a deployed, private logistic regression: {one_row(cluster, rng) * 1e3:.1f} ms.\n")
        print("| Workload | Time | Largest error |\n|---|--:|--:|")
        for name, task in tasks(rng):
            taken = seconds(cluster, job := task.computation(DTYPE), *task.secret, runs=3)
            error = np.abs(cluster.run(job, *task.secret).outputs["output_0"] - task.expected()).max()
            print(f"| {name} | {taken:.3f} s | {error:.0e} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
