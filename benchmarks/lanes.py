"""Have Dask's local distributed cluster score a table over two lanes, of which one is killed on the way."""

import json
import os
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter

import dask.dataframe
import numpy as np
import onnxruntime
import pandas as pd
from distributed import Client, LocalCluster, as_completed

import moose_py as pm
from benchmarks.harness import PARTIES, new_storage
from moose_py.demo import MODEL, ROWS

COUNT, PARTITIONS = 200_000, 40


def main(root: Path, stack: ExitStack) -> bool:
    storages = [new_storage(root) for _ in range(2)]
    lanes = [stack.enter_context(pm.LocalWorkers(storage=storage)) for storage in storages]
    lines = [f"{name} = {json.dumps([lane.addresses[name] for lane in lanes])}" for name in PARTIES]
    (file := root / "cluster.toml").write_text("\n".join(["version = 1", "[workers]", *lines]))
    stack.enter_context(pm.connect(file)).deploy(MODEL, "demo")

    rng = np.random.default_rng(0)
    frame = pd.read_csv(ROWS).sample(COUNT, replace=True, random_state=0, ignore_index=True)
    frame = (frame * rng.uniform(0.9, 1.1, frame.shape)).astype(np.float32)
    local = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    client, began = stack.enter_context(Client(stack.enter_context(local))), perf_counter()
    lazy = pm.predictors.predict_dask(file, "demo", dask.dataframe.from_pandas(frame, PARTITIONS))
    parts = []
    for future in as_completed(client.compute(lazy.to_delayed())):
        parts.append(future.result())
        if len(parts) == PARTITIONS // 3:
            for pid in lanes[1].pids.values():
                os.kill(pid, signal.SIGKILL)
    seconds, result = perf_counter() - began, pd.concat(parts).sort_index()

    labels, scores = onnxruntime.InferenceSession(MODEL).run(None, {"rows": frame.to_numpy()})
    once, equal = result.index.equals(frame.index), int((result.label == labels).sum())
    error = np.abs(result[["probabilities_0", "probabilities_1"]].to_numpy() - scores).max()
    runs = [lane.log.count("run done") // len(PARTIES) for lane in lanes]
    print(f"{COUNT} rows in {seconds:.1f} s, by {runs} runs on the lanes. Every row once: {once}.")
    print(f"{equal} labels equal onnxruntime's, and the largest error is {error:.0e}.")
    return once and equal == COUNT


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, ExitStack() as resources:
        right = main(Path(folder), resources)
    sys.exit(not right)
