"""A deployed model as its client sees it: a name, and whichever version is live."""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from moose_py.client.registry import Registry
from moose_py.client.runtime import Result
from moose_py.compiler.pipeline import compile_graph
from moose_py.compiler.program import Program
from moose_py.errors import ModelError
from moose_py.frontends.onnx.client import ClientSide
from moose_py.ir import proto
from moose_py.ir.graph import Graph
from moose_py.predictors import batches
from moose_py.predictors.inputs import model_inputs
from moose_py.predictors.interface import as_arguments
from moose_py.predictors.manifest import Manifest
from moose_py.predictors.plans import check_graph
from moose_py.predictors.ranges import rehearsal, rehearse
from moose_runtime.errors import InputError
from moose_runtime.values import Array

_MOST_SMALL_BATCHES = 4  # beyond which one of the next size takes their place


def label_outputs(graph: Graph) -> list[str]:
    """Those that are one whole number or flag for each row."""
    outputs = graph.named("output").items()
    return [name for name, node in outputs if not node.type.dtype.is_float and math.prod(node.type.shape[1:]) == 1]


def only_labels(graph: Graph) -> Graph:
    if not (labels := label_outputs(graph)):
        raise ModelError("The model gives no labels, only scores.")
    return Graph.live(node for node in graph.nodes if node.op != "output" or node.attributes["name"] in labels)


class Version:
    """One deploy of a model, which never changes. The client checks its graphs, and compiles them itself."""

    def __init__(self, registry: Registry, name: str, version: str, labels_only: bool = False) -> None:
        self.name, self.version, self._registry = name, version, registry
        self.manifest = Manifest.from_bytes(registry.manifest(name, version))
        self._runtime = registry.lanes[0].for_model(name, version)
        self._labels_only = labels_only
        self._programs: dict[int, tuple[Program, Program | None]] = {}
        self._lock = threading.Lock()

    @property
    def client(self) -> ClientSide:
        return self.manifest.interface.client

    def program(self, size: int) -> Program:
        return self._compiled(size)[0]

    def _compiled(self, size: int) -> tuple[Program, Program | None]:
        with self._lock:
            if size not in self._programs:
                data = self._registry.file(self.name, self.version, f"graph-{size}", self.manifest.graphs[size])
                graph = check_graph(proto.from_bytes(data), self._registry.parties)
                graph = only_labels(graph) if self._labels_only else graph
                self._programs[size] = compile_graph(graph, self._runtime.target), rehearsal(graph)
            return self._programs[size]

    def batch_rows(self, count: int | None) -> int:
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

    def run(self, x: Any, *, first_row: int = 0) -> Result:
        inputs = model_inputs(self.client, x)
        return batches.in_batches(inputs, self.batch_rows(batches.row_count(inputs)), partial(self._batch, first_row))

    def _batch(self, first_row: int, inputs: batches.Inputs, start: int) -> Result:
        interface, (program, check) = self.manifest.interface, self._compiled(batches.row_count(inputs) or 0)
        arguments = as_arguments(interface.feeds(inputs, first_row + start))
        for name, node in program.logical.named("argument").items():
            if (shape := np.shape(arguments[name])) != node.type.shape:
                raise InputError(f"The model is deployed for rows of shape {node.type.shape[1:]}, not {shape[1:]}.")
        rehearse(check, arguments)
        result = self._runtime.run(program, **arguments)
        return replace(result, outputs=self.finished(result.outputs))

    def finished(self, results: Mapping[str, Array]) -> dict[str, Array]:
        interface = self.manifest.interface
        ports = [port for port in interface.outputs if port.name in results]
        labels = {name: each for name, each in interface.labels.items() if name in results}
        return replace(interface, outputs=ports, labels=labels).finished(results)


class DeployedModel:
    """Each call asks the workers which version is live, and uses that one for all its rows."""

    def __init__(self, registry: Registry, name: str, labels_only: bool = False) -> None:
        self.name, self._registry, self._labels_only = name, registry, labels_only
        self._latest = Version(registry, name, registry.live(name), labels_only)

    def live(self) -> Version:
        version, latest = self._registry.live(self.name), self._latest
        if version != latest.version:
            self._latest = latest = Version(self._registry, self.name, version, self._labels_only)
        return latest

    def run(self, x: Any) -> Result:
        """As `predict`, with the time, the traffic and the program."""
        return self.live().run(x)

    def predict(self, x: Any) -> dict[str, Array]:
        """Arrays by output name, as the predictor that was deployed gives them."""
        return self.run(x).outputs
