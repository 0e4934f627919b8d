"""Time XGBoost's 500 trees of depth 6 on 100 made-up features, with private weights, on three worker processes."""

import resource
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np
import xgboost

import moose_py as pm
from benchmarks.harness import print_headings, print_row, timed, worker_memory


def main() -> None:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_000, 100)).astype(np.float32)
    estimator = xgboost.XGBClassifier(n_estimators=500).fit(x, np.sin(x).sum(1) + rng.normal(0, 3, len(x)) > 0)
    with tempfile.TemporaryDirectory() as folder:
        estimator.save_model(path := Path(folder, "model.json"))
        model = path.read_bytes()

    with pm.LocalWorkers() as workers, pm.GrpcMooseRuntime(workers.addresses) as runtime:
        began = perf_counter()
        predictor = pm.predictors.from_onnx(model, private=True)
        first = predictor.run(x[:1], runtime)
        others, nodes = perf_counter() - began - first.stats.seconds, len(estimator.get_booster().trees_to_dataframe())
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
        print(f"{nodes} nodes. Reading and compiling took {others:.1f} s, and this process {memory:.0f} MB.\n")
        print_headings("Rows", "Time", "Traffic", "Peak memory of alice, bob, carole", "Labels equal", "Largest error")
        for rows in (1, 64, 640):
            predictor.run(x[: min(rows, 64)], runtime)
            seconds, result = timed(predictor.run, x[:rows], runtime)
            equal = np.sum(result.outputs["label"] == estimator.predict(x[:rows]))
            error = np.abs(result.outputs["probabilities"] - estimator.predict_proba(x[:rows])).max()
            traffic = result.stats.bytes_sent / 1e6
            print_row(rows, f"{seconds:.2f} s", f"{traffic:.0f} MB", worker_memory(workers), equal, f"{error:.0e}")


if __name__ == "__main__":
    main()
