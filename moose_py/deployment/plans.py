"""All that a deploy will send: the public manifest and graphs, and the weights that it will share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np

from moose_py.analysis import calibration
from moose_py.analysis.precision import SPLITS, PrecisionCheck
from moose_py.analysis.ranges import range_check, run_range_check
from moose_py.artifacts.interface import Ranges, as_arguments
from moose_py.artifacts.manifest import Manifest
from moose_py.artifacts.program import Program
from moose_py.compiler.target import Target
from moose_py.deployment.input_ranges import WIDEST, Prober
from moose_py.dsl.boundary import CALLER
from moose_py.errors import ModelError
from moose_py.frontends.public import PublicValue, recording, summary
from moose_py.ir import proto
from moose_py.ir.dtypes import DType, float64
from moose_py.ir.graph import Graph, Node
from moose_py.ir.placements import Placement
from moose_py.predictors import batches
from moose_py.predictors.base import Predictor
from moose_py.predictors.columns import column_names, header_may_be_a_row
from moose_py.predictors.inputs import model_inputs
from moose_runtime.errors import ConfigurationError, DomainError, InputError, MooseError, RangeError
from moose_runtime.values import Array

_BATCH_STEP = 8
_PROBED_ROWS = 64
_MOST_BATCH_SIZES = 16
_MOST_BATCH_ROWS = 1 << 20
_MOST_BATCH_VALUES = 1 << 28  # in any one tensor
_SMALL_BATCHES = 16  # of values near 1e-6, on which a model without a sample is tried


class Weight(NamedTuple):
    array: Array
    dtype: DType
    placement: Placement


@dataclass(frozen=True)
class Plan:
    manifest: Manifest
    graphs: Mapping[int, Graph]  # by batch size
    weights: Mapping[str, Weight]  # by key
    ranges_hold: bool  # whether the model was seen not to overflow at their corners
    warnings: Sequence[str] = ()  # for the owner
    exceptions: Sequence[PublicValue] = ()  # all that a private model's weights have put into the manifest and graphs


def _check_reveals_are_last(graph: Graph) -> None:
    """Whether a client goes on after a reveal, or fails, would tell the workers a fact of the model's choosing."""
    revealed: set[Node] = set()
    for node in graph.nodes:
        if not revealed.isdisjoint(node.inputs):
            if node.placement != CALLER or not (node.op == "output" or (node.op, node.type.dtype) == ("cast", float64)):
                raise ModelError(f"A deployed model only returns what it reveals, and this one goes on to `{node.op}`.")
            revealed.add(node)
        elif node.placement == CALLER and any(each.placement != CALLER for each in node.inputs):
            revealed.add(node)


def check_graph(graph: Graph, parties: Sequence[str]) -> Graph:
    """Whoever wrote a model, it must keep a client's rows among the three workers, and reveal to the client alone."""
    for node in graph.nodes:
        hosts = node.placement.hosts
        if node.op in ("load", "save", "save_shares", "counted") or not set(hosts) <= {CALLER.name, *parties}:
            raise ModelError(f"A deployed model cannot use `{node.op}` on {node.placement}.")
        if CALLER.name in hosts and len(hosts) > 1:
            raise ModelError(f"A deployed model cannot make its client one of {node.placement}.")
        if node.op in ("argument", "output") and node.placement != CALLER:
            raise ModelError(f"A deployed model has no {node.op} on {node.placement}.")
    for disclosure in Program(graph, Target(), {}, 0, {}).disclosures:
        if disclosure.host != CALLER.name:
            raise ModelError(f"A deployed model reveals to its client alone, and in this one {disclosure}.")
    _check_reveals_are_last(graph)
    return graph


def _loading(graph: Graph, weights: dict[str, Weight]) -> Graph:
    """The graph with stored shares in place of its parameters, which go into `weights`."""
    names: dict[Node, str] = {}  # of the parameters, as their owner has them
    nodes: dict[Node, Node] = {}
    for node in graph.nodes:
        name: Any = (
            node.attributes["name"] if node.op == "argument" else next(filter(None, map(names.get, node.inputs)), None)
        )
        if name not in graph.parameters:
            nodes[node] = replace(node, inputs=tuple(nodes[each] for each in node.inputs))
        elif node.op in ("argument", "cast"):
            names[node] = name
        elif node.op == "move" and node.placement.is_secret:
            weight = Weight(graph.parameters[name], node.type.dtype, node.placement)
            known = weights.get(name, weight)  # from another batch size, which may have other weights
            same = known[1:] == weight[1:] and np.array_equal(known.array, weight.array)
            weights.setdefault(key := name if same else f"{name}, {len(weights)}", weight)
            attributes = {"key": key, "dtype": node.type.dtype, "shape": node.type.shape}
            nodes[node] = replace(node, op="load_shares", inputs=(), attributes=attributes)
        else:
            raise ModelError(f"A private parameter is used on {node.placement}, where it would not stay private.")
    return Graph(tuple(nodes.values()))


def _varied(x: Array, spread: float, rng: np.random.Generator) -> Array:
    """Integers may be indices, so they change only to 0, or with the full spread also to 1."""
    if x.dtype.kind == "f":
        return np.asarray(x + spread * rng.random(x.shape) * (x + (x == 0)))
    changed = rng.random(x.shape) < 0.5
    changed[0], changed[1] = False, True
    return np.where(changed, (x == 0) & (spread == 1), x)


def _named(predictor: Predictor, sample: Any) -> Predictor:
    """With the sample's names for its columns, if it has none of its own."""
    client = predictor.interface.client
    shape, names = client.inputs[0].shape or (None, None), column_names(sample) or predictor.sample_columns
    if repeated := [name for name, times in Counter(client.columns).items() if times > 1]:
        raise ModelError(f"The column {repeated[0]!r} is named more than once. Name each of the model's columns once.")
    count = len(client.inputs) if len(client.inputs) > 1 else (*shape, 1)[1]
    if client.columns and count not in (None, len(client.columns)):
        raise ModelError(f"The model takes {count} features, and {len(client.columns)} columns are named.")
    fits = names and len(client.inputs) == 1 and len(shape) == 2 and count in (None, len(names))
    if not fits or client.columns:
        return predictor
    if header_may_be_a_row(sample) if column_names(sample) else predictor.sample_header_may_be_a_row:
        raise InputError(
            "The sample's header reads as values, and may be its first row, which the deploy would publish. "
            "Read it without a header, or name the model's columns with --columns or predictor.variant(columns=...)."
        )
    return predictor.variant(columns=names)


class _DeployPlanner:
    def __init__(self, predictor: Predictor, parties: Sequence[str], sample: Any) -> None:
        self.predictor, self._parties, self._client = predictor, parties, predictor.interface.client
        self._sample = None if sample is None else model_inputs(self._client, sample)
        if self._sample is None:
            feeds = self._client.blank(1)
        else:  # a dtype that adapts is yet to be chosen
            dtype = max(SPLITS, key=lambda each: each.integ) if predictor.adapts else predictor.dtype
            feeds = replace(predictor.interface, ranges=(), dtype=dtype).feeds(self._sample)
        if not feeds:
            raise ModelError("The model leaves the shape of a row open. Give a sample of its inputs.")
        if not all(each.ndim and len(each) == len(feeds[0]) > 0 for each in feeds):
            raise InputError("To be deployed, a model needs inputs that have the same number of rows, at least one.")
        self._feeds, self._extremes = feeds, [calibration.extremes(each) for each in feeds]

    def rows(self, count: int) -> list[Array]:
        return [each[np.linspace(0, len(each) - 1, count, dtype=int)] for each in self._feeds]

    def trace(self, feeds: Sequence[Array]) -> Graph:
        return self.predictor.trace(feeds, self._parties, CALLER.name)

    def batch_sizes(self) -> list[int]:
        if size := self._client.inputs[0].fixed_rows:
            return [size]
        most = batches.most_rows(self.trace(self.rows(1)))
        return [_BATCH_STEP**power for power in range(most.bit_length()) if _BATCH_STEP**power <= most]

    def check_batch_size(self, size: int) -> None:
        rows = self._client.inputs[0].fixed_rows or 1
        width = max(batches.largest_value(self.trace(self.rows(rows))) // rows, 1)
        if size * width > _MOST_BATCH_VALUES:
            raise ConfigurationError(
                f"A batch of {size:,} rows makes a tensor of {size * width:,} values, and the limit is "
                f"{_MOST_BATCH_VALUES:,}. This model takes batches of up to {_MOST_BATCH_VALUES // width:,} rows."
            )

    def pads(self) -> bool:
        if self.predictor.is_tabular or self._client.inputs[0].fixed_rows:
            return self.predictor.is_tabular
        if self.predictor.mixes_rows:
            return False

        def in_floats(feeds: batches.Inputs) -> Mapping[str, Array]:
            return run_range_check(range_check(self.trace(list(feeds.values()))), feeds)

        rng, feeds = np.random.default_rng(0), self.rows(3)
        for spread in (1, 1e-3):  # copies of one row would hide that rows affect each other
            try:
                return batches.is_rowwise(as_arguments([_varied(x, spread, rng) for x in feeds]), in_floats)
            except (RangeError, DomainError) as error:
                fault = error
        advice = "Give it a sample of its inputs, or a wider dtype." if self._sample is None else "Try a wider dtype."
        raise ModelError(f"The model fails on the rows that a deploy tries it with. {advice}\n{fault}")

    def _prober(self, rows: int) -> Prober:
        return Prober(self.trace(self.rows(rows)), self._client.feeds, self.rows(rows))

    def calibrate(self, rows: int) -> None:
        def holds(dtype: DType) -> bool:
            if not self.predictor.private and dtype.bits == 64:  # its clients look for overflow themselves
                return True
            try:
                other = self.predictor.variant(dtype=dtype)
                prober = _DeployPlanner(other, self._parties, self._sample)._prober(rows)
            except MooseError:
                return False
            return prober.holds(prober.roomy(self._extremes))

        if self._sample is not None:
            self.predictor.calibrate(self._sample, holds=holds)

    def ranges(self, rows: int) -> tuple[Ranges, bool]:
        """The widest that hold, or else plain ones; and whether they hold."""
        prober = self._prober(rows)
        if self._sample is None:
            if (widest := prober.widest(self.predictor.dtype.integ)) is None:
                advice = "Give a sample of its inputs (--sample), from which to choose its ranges and its dtype."
                raise ModelError(f"The model holds no range of inputs around zero. {advice}\n{prober.fault}")
            return widest, True
        run_range_check(range_check(self.trace(feeds := self.rows(rows))), as_arguments(feeds))
        return prober.around(self._extremes)

    def _rounds_small_rows(self, rows: int) -> bool:
        rng, feeds = np.random.default_rng(0), list(zip(self._client.feeds, self.rows(rows), strict=True))

        def small() -> batches.Inputs:
            scale = 10 ** rng.uniform(-6, -4.5)
            return as_arguments(
                [x if feed.coded or x.dtype.kind != "f" else scale * rng.random(x.shape) for feed, x in feeds]
            )

        try:
            trial = PrecisionCheck(self.trace(self.rows(rows)), self.predictor.dtype, True)
            return not all(trial.keeps_labels(small()) for _ in range(_SMALL_BATCHES))
        except (RangeError, DomainError):
            return True

    def exceptions(self, ranges: Ranges) -> Iterator[PublicValue]:
        """List what the manifest tells of a private model, beyond the client's steps."""
        predictor = self.predictor
        for name, labels in predictor.interface.labels.items():
            yield PublicValue(name, "labels", summary(labels))
        if predictor.dtype_is_chosen:
            yield PublicValue("dtype", "precision", str(predictor.dtype))
        if any(ends is not None for ends in ranges):
            yield PublicValue("ranges", "ranges", "as above")

    def warnings(self, rows: int, ranges: Ranges) -> Iterator[str]:
        yield from self.predictor.caveats
        if self._sample is not None:
            return
        if (least := min((ends[1].min() for ends in ranges if ends is not None), default=WIDEST)) < WIDEST:
            yield f"ranges were cut, one to ±{least:.3g}, and clients refuse rows beyond them. A sample fits them."
        if (
            self.predictor.adapts
            and not all(feed.coded for feed in self._client.feeds)
            and self._rounds_small_rows(rows)
        ):
            yield f"{self.predictor.dtype} does not suit rows of values near 1e-6. If yours are such, give a sample."


def plan(
    predictor: Predictor, parties: Sequence[str], private: bool, sample: Any, batch_sizes: Sequence[int] | None
) -> Plan:
    if batch_sizes is not None and not (
        0 < len(batch_sizes) <= _MOST_BATCH_SIZES and all(isinstance(size, int) and size > 0 for size in batch_sizes)
    ):
        raise ConfigurationError(f"Batch sizes are 1 to {_MOST_BATCH_SIZES} positive whole numbers.")
    if batch_sizes and max(batch_sizes) > _MOST_BATCH_ROWS:
        raise ConfigurationError(f"A batch has at most {_MOST_BATCH_ROWS:,} rows. Longer inputs take several batches.")
    sample = predictor.sample if sample is None else sample
    planner = _DeployPlanner(_named(predictor.variant(private=private), sample), parties, sample)
    if batch_sizes:
        planner.check_batch_size(max(batch_sizes))
    sizes, pads = sorted(set(batch_sizes or planner.batch_sizes())), planner.pads()
    if not (pads or batch_sizes or len(sizes) == 1):
        raise ModelError("The model's rows affect each other, so batches cannot be padded. State its batch sizes.")
    probed = max([sizes[0], *(size for size in sizes if size <= _PROBED_ROWS)])
    planner.calibrate(probed)
    ranges, hold = planner.ranges(probed) if private else (planner.predictor.interface.ranges, True)
    weights: dict[str, Weight] = {}
    with recording() as published:
        graphs = {size: check_graph(_loading(planner.trace(planner.rows(size)), weights), parties) for size in sizes}
    exceptions = [*published, *planner.exceptions(ranges)] if private else []
    digests = {size: sha256(proto.to_bytes(graph, locations=False)).hexdigest() for size, graph in graphs.items()}
    manifest = Manifest(replace(planner.predictor.interface, ranges=ranges), digests, private, pads)
    return Plan(manifest, graphs, weights, hold, list(planner.warnings(probed, ranges)), exceptions)
