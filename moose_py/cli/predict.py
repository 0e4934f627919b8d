"""`moose predict`."""

from __future__ import annotations

from pathlib import Path

from moose_py.cli.workers import in_bytes, say, workers


def run(model: Path, rows: Path, cluster: Path | None, output: Path | None, dtype: str | None) -> None:
    with workers(cluster) as connect:
        import numpy as np

        from moose_py.cli.files import check_destination, read_array, write_results
        from moose_py.predictors import from_onnx

        check_destination(output, model, rows, cluster)
        predictor, x = from_onnx(model, dtype), read_array(rows)
        # A model that was exported for a fixed number of rows takes that many at a time.
        count, size = len(np.atleast_1d(x)), (predictor.model.inputs[0].shape or [None])[0]
        batches = np.split(x, count // size) if size and count > size and not count % size else [x]
        runtime = connect()
        results = [predictor.run(batch, runtime) for batch in batches]
    outputs = {
        name: np.concatenate([np.atleast_1d(each.outputs[name]) for each in results]) for name in results[0].outputs
    }
    write_results(output, outputs)
    stats = [result.stats for result in results]
    say(
        f"{count} rows in {sum(each.seconds for each in stats):.2f} s: "
        f"{sum(each.rounds for each in stats)} rounds, {in_bytes(sum(each.bytes_sent for each in stats))}."
    )
