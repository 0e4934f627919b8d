"""The workloads that Moose has published times for, in the 128-bit ring; and one row through a deployed model."""

import argparse
import io
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from time import perf_counter

import numpy as np
from floor import seconds
from workloads import PARTIES, Workload, sigmoid

import moose_py as pm
from moose_py.cli import approve
from moose_runtime.transport.tls.certificates import issue

DTYPE = pm.fixed(24, 40)

POLICY = 'version = 1\n[identities.client]\ndeploy = ["logreg"]\n[identities.client.models.logreg]\n'
POLICIES = {
    "Plain text": None,
    "TLS, approved programs": POLICY,
    "TLS, approved programs and a limit on rows": POLICY + "rows = 1_000_000",  # which each run counts on disk
}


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


def one_row(root: Path, policy: str | None, calls: int) -> tuple[list[float], float]:
    """The seconds of each call after a warm-up, each with a row of its own; and the largest error."""
    rng, storage = np.random.default_rng(0), {name: tempfile.mkdtemp(dir=root) for name in PARTIES}
    x, weights = rng.normal(size=(1 + calls, 100)), rng.normal(0, 0.1, 100)
    predictor, options = pm.predictors.LinearClassifier(weights, 0.5), {"sample": x, "batch_sizes": [1]}
    certs = settings = None
    if policy:
        issue(certs := root / "certs", [*PARTIES, "client"])
        (root / "policy.toml").write_text(policy)
        settings = {name: {"policy": root / "policy.toml"} for name in PARTIES}
    with (
        pm.LocalWorkers(certs=certs, storage=storage, settings=settings) as workers,
        pm.predictors.Cluster(workers.addresses, certs=certs) as cluster,
    ):
        if policy:
            cluster.deploy(predictor, "logreg", plan=root / "plan", **options)
            with redirect_stdout(io.StringIO()):
                approve.run(root / "plan", root / "policy.toml", yes=True, revoke=False)
        cluster.deploy(predictor, "logreg", **options)
        model, times, scores = cluster.model("logreg"), [], []
        for row in x:
            began = perf_counter()
            outputs = model.predict(row[None])
            times.append(perf_counter() - began)
            scores.append(outputs["probabilities"][0, 1])
    return times[1:], np.abs(scores - sigmoid(np, x @ weights + 0.5)).max()


def report_rows(calls: int) -> None:
    print("| One row through a deployed, private logistic regression | Median | 95th percentile | Largest error |")
    print("|---|--:|--:|--:|")
    for name, policy in POLICIES.items():
        with tempfile.TemporaryDirectory() as root:
            times, error = one_row(Path(root), policy, calls)
        median, high = np.percentile(times, [50, 95]) * 1e3
        print(f"| {name} | {median:.1f} ms | {high:.1f} ms | {error:.0e} |", flush=True)


def report_workloads() -> None:
    print("| Workload | Time | Largest error |\n|---|--:|--:|")
    with pm.LocalWorkers() as workers, pm.GrpcMooseRuntime(workers.addresses) as runtime:
        for name, task in tasks(np.random.default_rng(0)):
            taken = seconds(runtime, job := task.computation(DTYPE), *task.secret, runs=3)
            error = np.abs(runtime.run(job, *task.secret).outputs["output_0"] - task.expected()).max()
            print(f"| {name} | {taken:.3f} s | {error:.0e} |", flush=True)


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
