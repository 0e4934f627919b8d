"""`moose predict`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from moose_py.cli.notices import saying_warnings
from moose_py.cli.scripts import file_of, python_object
from moose_py.cli.workers import compile_kernels, in_bytes, report, say, workers
from moose_py.errors import ModelError
from moose_runtime.errors import ConfigurationError, InputError

if TYPE_CHECKING:  # the rest is imported while the local workers start
    from moose_py.cli.files import Piece
    from moose_py.client.runtime import Result
    from moose_py.deployment.deployed import Version
    from moose_py.frontends.onnx.client import ClientSide
    from moose_py.predictors import Predictor
    from moose_runtime.values import Array

Numbers = Literal["fixed", "float"]

_VALUES_AT_ONCE = 1 << 18


class PredictionTask(NamedTuple):
    model: str
    rows: Path
    output: Path | None
    columns: list[str] | None
    carried: str | None
    labels_only: bool = False
    last_row_is_data: bool = False
    is_dry_run: bool = False


def as_stated(predictor: Predictor, dtype: str | None, private: bool) -> Predictor:
    """Apply --dtype and --private. The dtype comes last, since a predictor that turns private may choose another."""
    predictor = predictor.variant(private=private or predictor.private)
    return predictor.variant(dtype=dtype) if dtype else predictor


def load_predictor(model: str, dtype: str | None, private: bool) -> Predictor:
    from moose_py.predictors import Predictor, from_onnx

    if ".py:" not in model:
        return from_onnx(model, dtype, private=private)
    found = python_object(model)
    found = found() if isinstance(found, type) and issubclass(found, Predictor) else found
    if not isinstance(found, Predictor):
        raise ModelError(f"{model} is not a Predictor.")
    return as_stated(found, dtype, private)


@contextmanager
def _progress() -> Iterator[Callable[[float, int], None]]:
    """A bar on a terminal. It takes the fraction that is done, and the rows."""
    if not sys.stderr.isatty():
        yield lambda done, rows: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("0 rows", total=1)
        yield lambda done, rows: bar.update(task, completed=done, description=f"{rows} rows")


def _pieces(job: PredictionTask, client: ClientSide, divides: Callable[[Any], bool]) -> Iterator[Piece]:
    """Read the rows piece by piece, unless they do not `divide` so."""
    from moose_py.cli.files import as_one, read_pieces

    rest = read_pieces(job.rows, client, job.columns, job.carried, _VALUES_AT_ONCE, job.last_row_is_data)
    first = next(rest)
    pieces = chain([first], rest)
    yield from [as_one(pieces)] if first.done < 1 and not divides(first.x) else pieces


def _score(
    job: PredictionTask, client: ClientSide, predict: Callable[..., Result], divides: Callable[[Any], bool]
) -> None:
    from moose_py.cli.files import write_pieces
    from moose_py.client.runtime import Stats

    stats = Stats.total([])

    def results() -> Iterator[tuple[Mapping[str, Array], Mapping[str, Array]]]:
        nonlocal stats
        pieces = _pieces(job, client, divides)
        first, rows = next(pieces), 0  # before the bar, since reading it may print notices
        with _progress() as show:
            for x, carried, done in chain([first], pieces):
                result = predict(x, first_row=rows)
                stats = Stats.total([stats, result.stats])
                rows += (next(iter(result.outputs.values())).shape or [1])[0]
                show(done, rows)
                yield result.outputs, carried

    with saying_warnings():
        count = write_pieces(job.output, results())
    say(f"{count} rows in {stats.seconds:.2f} s: {stats.rounds} rounds, {in_bytes(stats.bytes_sent)}.")


def _is_named_as_file(model: str) -> bool:
    return model.lower().endswith((".onnx", ".json", ".ubj"))


def _divides(version: Version) -> bool:
    return version.manifest.pads or bool(version.client.inputs[0].fixed_rows)


def _with_deployed(job: PredictionTask, cluster: Path) -> None:
    from moose_py.cli.files import check_destination, count_rows
    from moose_py.deployment import dry_runs
    from moose_py.predictors import connect

    def read(version: Version) -> Iterator[Any]:
        return (piece.x for piece in _pieces(job, version.client, lambda x: _divides(version)))

    def count(version: Version) -> int | None:
        return count_rows(job.rows, version.client, job.columns, job.last_row_is_data)

    check_destination(job.output, job.rows, cluster)
    with connect(cluster) as runtime:

        def live() -> Version:
            return runtime.model(job.model, labels_only=job.labels_only).live()

        if job.is_dry_run:
            compile_kernels()
            with saying_warnings():
                found = dry_runs.of_deployed(runtime, job.model, live, read, count)
            report(found)
            return
        try:
            version = live()  # one for the whole file
        except (ModelError, InputError) as error:
            if not _is_named_as_file(job.model):
                raise
            raise ModelError(f"There is no file {job.model}. {error}") from None
        compile_kernels()
        _score(job, version.client, version.run, lambda x: _divides(version))


def run(
    job: PredictionTask,
    cluster: Path | None,
    dtype: str | None,
    sample: Path | None,
    private: bool,
    on_host: Numbers | None,
) -> None:
    if on_host and cluster:
        raise ConfigurationError("--on-host computes in this process, on your own data, so it takes no cluster.")
    if on_host and job.is_dry_run:
        raise ConfigurationError("--dry-run runs nothing, so it does not go with --on-host.")
    path = file_of(job.model)
    needs_file = _is_named_as_file(job.model) and (cluster is None or dtype or sample or private)
    if not path.is_file() and path.name == job.model and not needs_file:
        if cluster is None:
            raise ModelError(f"There is no file {job.model}. If that is a deployed model, give --cluster.")
        if dtype or sample or private:
            raise ConfigurationError("--dtype, --sample and --private need the model's file.")
        return _with_deployed(job, cluster)
    if job.labels_only:
        raise ConfigurationError("--labels-only is for a deployed model, not for a model's file.")
    with nullcontext() if on_host else workers(cluster) as connect:
        from moose_py.cli.files import check_destination, read_inputs
        from moose_py.debug.hosting import HostRuntime
        from moose_py.deployment import dry_runs

        check_destination(job.output, path, job.rows, cluster, sample)
        predictor = load_predictor(job.model, dtype, private)
        client = predictor.interface.client
        if sample:
            with saying_warnings():
                typical, _ = read_inputs(sample, client, job.columns, job.carried, job.last_row_is_data)
                predictor.calibrate(typical, keep_dtype=bool(dtype))
            say(f"Computing in {predictor.dtype}.")
        for caveat in predictor.caveats:
            say(f"Warning: {caveat}")
        runtime = connect() if connect else HostRuntime(numbers=on_host or "fixed")
        if not job.is_dry_run:
            return _score(job, client, partial(predictor.run, runtime=runtime), predictor.divides)
        with saying_warnings():
            pieces = _pieces(job, client, predictor.divides)
            found = dry_runs.of_predictor(predictor, (each.x for each in pieces), runtime)
        return report(found)
