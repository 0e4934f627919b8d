"""Time the workloads that Moose has published times for, in the 128-bit ring, and one row through a deployed model."""

import argparse
import io
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

import moose_py as pm
from benchmarks.harness import PARTIES, issue_with_policy, median_seconds, new_storage, print_headings, print_row, timed
from benchmarks.tasks import chain, sigmoid
from benchmarks.workloads import Workload
from moose_py.cli import approve

DTYPE = pm.fixed(24, 40)

POLICY = 'version = 1\n[identities.client]\ndeploy = ["logreg"]\n[identities.client.models.logreg]\n'
POLICIES = {
    "Plain text": None,
    "TLS, approved programs": POLICY,
    "TLS, approved programs and a limit on rows": POLICY + "rows = 1_000_000",  # which each run counts on disk
}


def training(xp, x, y):
    """Fit a logistic regression by gradient descent, with a step for each batch."""
    w = 0 * x[0, 0]
    for rows, labels in zip(x, y, strict=True):
        w = w - (sigmoid(xp, rows @ w) - labels) @ rows * (0.1 / len(rows))
    return w


def tasks(rng: np.random.Generator):
    """Yield each workload with its title."""

    def matrices(*shape: int) -> list[np.ndarray]:
        return [np.linalg.qr(rng.normal(size=shape))[0] for _ in range(2)]

    def product(xp, x, y):
        return x @ y

    for size in (1, 10, 100, 1000):
        yield f"One product, {size}x{size}", Workload(product, matrices(size, size))
    for size in (1, 10, 100):
        yield f"A chain of 100, {size}x{size}", Workload(chain, matrices(size, size))
        yield f"A batch of 100, {size}x{size}", Workload(product, matrices(100, size, size))
    for batch in (128, 512, 1024, 2048):
        x = rng.normal(size=(10, batch, 100))
        yield f"Ten steps of training, batch {batch}", Workload(training, [x, (x.sum(2) > 0).astype(float)])


def one_row(root: Path, policy: str | None, calls: int) -> tuple[tuple[float, ...], float]:
    """Return the seconds of each call after a warm-up, each with a row of its own, and the largest error."""
    rng, storage = np.random.default_rng(0), new_storage(root)
    x, weights = rng.normal(size=(1 + calls, 100)), rng.normal(0, 0.1, 100)
    predictor, options = pm.predictors.LinearClassifier(weights, 0.5), {"sample": x, "batch_sizes": [1]}
    certs = settings = None
    if policy:
        certs = root / "certs"
        policy_file = issue_with_policy(certs, policy)
        settings = {name: {"policy": policy_file} for name in PARTIES}
    with (
        pm.LocalWorkers(certs=certs, storage=storage, settings=settings) as workers,
        pm.predictors.Cluster(workers.addresses, certs=certs) as cluster,
    ):
        if policy:
            cluster.deploy(predictor, "logreg", plan=root / "plan", **options)
            with redirect_stdout(io.StringIO()):
                approve.run(root / "plan", policy_file, yes=True, revoke=False)
        cluster.deploy(predictor, "logreg", **options)
        model = cluster.model("logreg")
        times, outputs = zip(*(timed(model.predict, row[None]) for row in x), strict=True)
    scores = [each["probabilities"][0, 1] for each in outputs]
    return times[1:], np.abs(scores - sigmoid(np, x @ weights + 0.5)).max()


def report_rows(calls: int) -> None:
    print_headings("One row through a private logistic regression", "Median", "95th percentile", "Largest error")
    for name, policy in POLICIES.items():
        with tempfile.TemporaryDirectory() as root:
            times, error = one_row(Path(root), policy, calls)
        median, high = np.percentile(times, [50, 95]) * 1e3
        print_row(name, f"{median:.1f} ms", f"{high:.1f} ms", f"{error:.0e}")


def report_workloads() -> None:
    print_headings("Workload", "Time", "Largest error")
    with pm.LocalWorkers() as workers, pm.GrpcMooseRuntime(workers.addresses) as runtime:
        for name, task in tasks(np.random.default_rng(0)):
            taken = median_seconds(runtime, job := task.computation(DTYPE), *task.secret, runs=3)
            error = np.abs(runtime.run(job, *task.secret).outputs["output_0"] - task.expected()).max()
            print_row(name, f"{taken:.3f} s", f"{error:.0e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["row", "workloads"])
    parser.add_argument("--calls", type=int, default=500, help="with one row each")
    options = parser.parse_args()
    if options.only != "workloads":
        report_rows(options.calls)
    if options.only is None:
        print()
    if options.only != "row":
        report_workloads()


if __name__ == "__main__":
    main()
