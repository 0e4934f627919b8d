"""`moose predict`."""

from __future__ import annotations

from pathlib import Path

from moose_py.cli.workers import in_bytes, say, workers


def run(
    model: Path,
    rows: Path,
    cluster: Path | None,
    output: Path | None,
    dtype: str | None,
    sample: Path | None,
    private: bool,
    columns: str | None,
    carried: str | None,
) -> None:
    with workers(cluster) as connect:
        from moose_py.cli.files import check_destination, read_inputs, write_results
        from moose_py.predictors import from_onnx

        check_destination(output, model, rows, cluster, sample)
        predictor = from_onnx(model, dtype, private=private)
        names = [name.strip() for name in columns.split(",")] if columns else None
        x, ids = read_inputs(rows, predictor.model, names, carried)
        if sample:
            predictor.calibrate(read_inputs(sample, predictor.model, names, carried)[0], keep_dtype=bool(dtype))
            say(f"Computing in {predictor.dtype}.")
        result = predictor.run(x, connect())
    count, stats = write_results(output, result.outputs, ids), result.stats
    say(f"{count} rows in {stats.seconds:.2f} s: {stats.rounds} rounds, {in_bytes(stats.bytes_sent)}.")
