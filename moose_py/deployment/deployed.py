"""Predicts with a deployed model, which its client knows by a name, in whichever version is live."""

from __future__ import annotations

import threading
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from moose_py.analysis.ranges import RangeCheck
from moose_py.artifacts.interface import as_arguments
from moose_py.artifacts.manifest import ModelManifest
from moose_py.artifacts.program import Program, compile_program
from moose_py.client.runtime import Result
from moose_py.deployment.allowed_graphs import check_graph
from moose_py.deployment.labels import only_labels
from moose_py.deployment.registry import Registry
from moose_py.ir import proto
from moose_py.ir.graph import Graph
from moose_py.predictors import batches
from moose_py.predictors.inputs import checked_inputs
from moose_runtime.errors import InputError, MooseError, SupersededError
from moose_runtime.values import Array

_MOST_SMALL_BATCHES = 4  # rows that need more batches than this go in batches of the next size


class Version:
    """One deploy of a model, which never changes. The client checks, compiles and verifies its graphs itself."""

    def __init__(self, registry: Registry, name: str, version: str, labels_only: bool = False) -> None:
        self.name, self.version, self._registry = name, version, registry
        self.manifest = ModelManifest.from_bytes(registry.manifest(name, version))
        self.interface, self.client = self.manifest.interface, self.manifest.interface.client
        self._labels_only = labels_only
        self._programs: dict[int, tuple[Program, RangeCheck | None]] = {}
        self._lock = threading.Lock()
        # `self._runtime(latest)` is the runtime whose storage is this version's shares. `run` says what `latest` is.
        self._runtime = lru_cache(2)(partial(registry.lanes[0].for_model, name, version))

    def program(self, size: int) -> Program:
        """Return the program for batches of this size."""
        return self._compiled(size)[0]

    def _compiled(self, size: int) -> tuple[Program, RangeCheck | None]:
        """Return the program for a batch size, and the check of its rows. The first call fetches and verifies it."""
        with self._lock:
            if size not in self._programs:
                data = self._registry.file(self.name, self.version, f"graph-{size}", self.manifest.graphs[size])
                graph = check_graph(proto.from_bytes(data), self._registry.parties)
                graph = only_labels(graph) if self._labels_only else graph
                program = compile_program(graph, self._registry.lanes[0].target)
                program.verify()
                self._programs[size] = program, self._range_check(graph)
            return self._programs[size]

    def _range_check(self, graph: Graph) -> RangeCheck | None:
        """Return the check for overflow, or None if it only repeats `Interface.feeds`, as for most private models."""
        plain = [name for name, feed in as_arguments(self.client.feeds).items() if not feed.coded]
        check = RangeCheck(graph)
        return None if check.only_bounds(plain, self.interface.dtype.integ) else check

    def batch_rows(self, count: int | None) -> int:
        """Return the batch size in which so many rows go through.

        A model that cannot pad takes exactly one batch, or if it was exported for a fixed number of rows, several.
        """
        sizes = sorted(self.manifest.graphs)
        if not count:
            raise InputError("The inputs need the same number of rows, and at least one.")
        if self.manifest.pads:
            return next((size for size in sizes if count <= _MOST_SMALL_BATCHES * size), sizes[-1])
        if count not in sizes and (count % sizes[0] or not self.client.inputs[0].fixed_rows):
            raise InputError(
                f"The model takes {' or '.join(map(str, sizes))} rows at a time, and the input has {count}."
            )
        return count if count in sizes else sizes[0]

    def divides(self, x: Any) -> bool:
        """Return whether rows like these give the same results in several calls as in one, as a predictor does."""
        return self.manifest.pads or bool(self.client.inputs[0].fixed_rows)

    def run(self, x: Any, *, first_row: int = 0, latest: int = 0) -> Result:
        """Predict with this version. Errors count the rows from `first_row`.

        `latest` is the number of this version's entry in the model's history, as `Registry.live` gives it. Unless it is
        0, the first batch raises `SupersededError` if the history no longer ends with that entry.
        """
        inputs = checked_inputs(self.client, x, first_row)
        size = self.batch_rows(batches.row_count(inputs))
        return batches.in_batches(inputs, size, partial(self._run_batch, first_row, latest))

    def prepared(self, inputs: batches.Inputs, first_row: int) -> tuple[Program, batches.Inputs]:
        """Check one batch, and return its program and arguments."""
        program, check = self._compiled(batches.row_count(inputs) or 0)
        arguments = as_arguments(self.interface.feeds(inputs, first_row))
        for name, node in program.logical.named("argument").items():
            if (shape := np.shape(arguments[name])) != node.type.shape:
                raise InputError(f"The model is deployed for rows of shape {node.type.shape[1:]}, not {shape[1:]}.")
        if check:
            check.run(arguments)
        return program, arguments

    def _run_batch(self, first_row: int, latest: int, inputs: batches.Inputs, start: int) -> Result:
        """Check and run the batch that begins at row `start` of a call's rows."""
        program, arguments = self.prepared(inputs, first_row + start)
        if latest and program.graphs.keys().isdisjoint(self._registry.parties):
            raise SupersededError("No worker takes part, who could tell whether the version is still the latest.")
        result = self._runtime(latest if start == 0 else 0).run(program, **arguments)
        return replace(result, outputs=self.interface.finished(result.outputs))


class DeployedModel:
    """A model that is deployed under a name, as `Cluster.model` returns it.

    Each call uses the version that is live as it begins, for all its rows. To spare a request to each worker, it first
    tries the version that was live before, which they refuse if their history of the model has changed.

    Args:
        registry: The connection to the workers.
        name: The model's name.
        labels_only: Whether to get one label for each row, and no scores.

    Example:
        >>> from tempfile import mkdtemp
        >>> storage = {name: mkdtemp(dir=".") for name in ("alice", "bob", "carole")}
        >>> with pm.LocalWorkers(storage=storage) as workers, pm.predictors.Cluster(workers.addresses) as cluster:
        ...     deployment = cluster.deploy(pm.predictors.LinearRegressor([2, -1]), "score", batch_sizes=[1])
        ...     model = cluster.model("score")
        ...     model.predict([[3, 1], [0, 4]])["variable"].ravel().round(6)
        ...     model.run([[3, 1]]).stats.bytes_sent > 0
        ...     model.live().version == deployment.version
        array([ 5., -4.])
        True
        True
    """

    def __init__(self, registry: Registry, name: str, labels_only: bool = False) -> None:
        self.name, self._registry, self._labels_only = name, registry, labels_only
        version, number = registry.live(name)
        self._last_seen = Version(registry, name, version, labels_only), number

    def live(self) -> Version:
        """Ask the workers which version is live, and return it."""
        version, number = self._registry.live(self.name)
        known, _ = self._last_seen
        if version != known.version:
            known = Version(self._registry, self.name, version, self._labels_only)
        self._last_seen = known, number
        return known

    def run(self, x: Any) -> Result:
        """Predict, and return the outputs together with the time, the traffic and the program.

        Args:
            x: The rows, as `predict` takes them.
        """
        known, number = self._last_seen
        # The number is 0 if a later deploy or rollback was unfinished. It may have finished since, so ask the workers.
        if number:
            try:
                with suppress(SupersededError):
                    return known.run(x, latest=number)
            except MooseError as error:  # the rows may be meant for a newer version, which has other columns or ranges
                if error.retryable or (live := self.live()).version == known.version:
                    raise
                return live.run(x)
        return self.live().run(x)

    def predict(self, x: Any) -> dict[str, Array]:
        """Share the rows with the workers, and return the model's results.

        Args:
            x: An array or a data frame, or a dict of them for a model with several inputs.

        Returns:
            An array for each output, by name, as the predictor that was deployed gives them.

        Raises:
            InputError: The rows do not have the columns or the form that the model takes.
            RangeError: A value lies outside the model's ranges.
            RefusedError: A party's policy does not allow the prediction.
        """
        return self.run(x).outputs
