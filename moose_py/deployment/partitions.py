"""Scoring a Dask data frame over a cluster's lanes. Dask's processes are the data owner's, and are no party's."""

from __future__ import annotations

import os
import threading
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from moose_py.deployment.cluster import Cluster, connect
from moose_py.deployment.deployed import Version
from moose_py.predictors.columns import as_columns
from moose_runtime.config import file_state
from moose_runtime.errors import ConfigurationError, MooseError

_PASSES = 2  # over all lanes, before a partition fails

_lock = threading.Lock()


@lru_cache(8)
def _connected(file: str, state: tuple[Any, ...]) -> Cluster:
    return connect(file)


def _cluster(file: str) -> Cluster:
    """Connect as the file says at this moment, wherever the links on its path lead."""
    with _lock:
        return _connected(file, (os.path.realpath(file), file_state(Path(file))))


@lru_cache(256)
def _version(cluster: Cluster, lane: int, name: str, version: str, labels_only: bool) -> Version:
    return cluster.on_lane(lane).version(name, version, labels_only)


def _score(rows: Any, file: str, model: tuple[str, str, bool], empty: Any, partition_info: Any = None) -> Any:
    """A lost partition leaves no trace, so another lane can take it from the start."""
    if not len(rows):
        return empty.set_axis(rows.index)
    first = (partition_info or {}).get("number", 0)
    attempts = 0
    while True:
        cluster = _cluster(file)
        lane = (first + attempts) % len(cluster.lanes)
        attempts += 1
        try:
            outputs = _version(cluster, lane, *model).run(rows).outputs
            return type(empty)(as_columns(outputs.items()), rows.index).astype(empty.dtypes)
        except MooseError as error:
            if not error.retryable or attempts >= _PASSES * len(cluster.lanes):
                raise


def _live(cluster: Cluster, name: str, labels_only: bool) -> Version:
    for lane in range(len(cluster.lanes) - 1):
        try:
            return cluster.on_lane(lane).model(name, labels_only=labels_only).live()
        except MooseError as error:
            if not error.retryable:
                raise
    return cluster.on_lane(len(cluster.lanes) - 1).model(name, labels_only=labels_only).live()


def predict_dask(cluster_file: str | os.PathLike[str], name: str, frame: Any, *, labels_only: bool = False) -> Any:
    """A lazy data frame of predictions, with the index of `frame`, all by the version that is live now.

    Each of Dask's processes reads the cluster file and its certificates at the same path, and follows their changes.
    """
    if not hasattr(frame, "map_partitions") or not hasattr(frame, "columns"):
        raise ConfigurationError(f"A Dask data frame is needed, from the `dask` extra; not {type(frame).__name__}.")
    import pandas

    with connect(file := Path(cluster_file).absolute()) as cluster:
        version = _live(cluster, name, labels_only)
        nodes = version.program(min(version.manifest.graphs)).logical.named("output")
    if not version.manifest.pads:
        raise ConfigurationError(f"{name!r} takes only whole batches, so it cannot score partitions.")
    blank = {output: np.zeros((0, *node.type.shape[1:]), node.type.dtype.numpy_dtype) for output, node in nodes.items()}
    empty = pandas.DataFrame(as_columns(version.finished(blank).items()), frame._meta.index)
    empty = empty.astype({column: "string" for column, dtype in empty.dtypes.items() if dtype.kind == "O"})
    return frame.map_partitions(_score, str(file), (name, version.version, labels_only), empty, meta=empty)
