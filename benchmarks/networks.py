"""ResNet-18 and DistilBERT with private weights, deployed on three worker processes, against onnxruntime.

Run it as `python benchmarks/networks.py FOLDER`, on the folder that export_networks.py has filled.
"""

import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
import onnxruntime
from memory import peaks

import moose_py as pm
from moose_py.predictors import Cluster, from_onnx

DTYPE = pm.fixed(18, 22)
RUNS = 3


def measure(path: Path) -> str:
    sample = dict(np.load(path.with_suffix(".npz")))
    x = {name: rows[:1] for name, rows in sample.items()}
    [expected] = onnxruntime.InferenceSession(path).run(None, x)
    with tempfile.TemporaryDirectory() as root:
        storage = {name: tempfile.mkdtemp(dir=root) for name in ("alice", "bob", "carole")}
        with pm.LocalWorkers(storage=storage) as workers, Cluster(workers.addresses) as cluster:
            began = perf_counter()
            cluster.deploy(from_onnx(path, DTYPE), path.stem, sample=sample, batch_sizes=[1])
            deployed, model = perf_counter(), cluster.model(path.stem)
            model.live().program(1)
            compiled, times = perf_counter(), []
            for _ in range(RUNS):
                start = perf_counter()
                result = model.run(x)
                times.append(perf_counter() - start)
            logits, stats = result.outputs["logits"], result.stats
            cells = [
                f"{deployed - began:.0f} s | {compiled - deployed:.0f} s | {median(times):.1f} s | {stats.rounds}",
                f"{stats.bytes_sent / 1e6:.0f} MB | {peaks(workers)}",
                f"{logits.argmax()}, {expected.argmax()} | {np.abs(logits - expected).max():.0e}",
            ]
    return f"| {path.stem} | {' | '.join(cells)} |"


def main(folder: Path, names: list[str]) -> None:
    headings = (
        "Deploy | Compile | Predict | Rounds | Traffic | Peak memory of alice, bob, carole | Label, and in the clear"
    )
    print(f"| Model | {headings} | Largest error |\n|---|{'--:|' * 8}")
    for name in names or ("resnet18", "distilbert"):
        print(measure(folder / f"{name}.onnx"), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
