"""Running a model: tracing it once for each dtype, finding the dtype that suits a batch, and running the batches."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from moose_py.analysis.calibration import SPLITS, PrecisionCheck, first_suitable
from moose_py.artifacts.interface import Interface, as_arguments
from moose_py.artifacts.program import Program
from moose_py.client.local import LocalMooseRuntime
from moose_py.client.processes import PARTIES, parties_among
from moose_py.client.runtime import CLIENT, Result, Runtime
from moose_py.dsl.boundary import CALLER, output
from moose_py.dsl.computation import Argument, Computation
from moose_py.dsl.tensor import Tensor
from moose_py.ir.dtypes import DType
from moose_py.ir.graph import Graph
from moose_py.ir.placements import HostPlacement, Placement, is_stand_in
from moose_py.predictors.batches import Inputs, in_batches
from moose_runtime.errors import ConfigurationError
from moose_runtime.values import Array

_Prepare = Callable[[Inputs, int, Runtime], tuple[Program, Inputs]]  # `Predictor.prepared`, or a subclass's own


@dataclass(frozen=True)
class ModelSnapshot:
    """A predictor as its attributes stand at one moment, which is all that is needed to trace and run it."""

    interface: Interface
    private: bool
    adapts: bool  # whether rows that its dtype does not suit get another
    placement: Placement  # on which it computes
    outputs: Callable[..., Mapping[str, Tensor]]  # emits the model on a tensor for each feed
    batch_rows: Callable[[Inputs], int | None]
    in_dtype: Callable[[DType], ModelSnapshot]  # gives the same model with that dtype stated


def prediction_function(
    model: Callable[..., Mapping[str, Tensor]], placement: Placement, arguments: Sequence[Argument]
) -> Callable[..., Any]:
    """Return a function to trace, which applies `model` on `placement` and reveals its outputs to the caller alone."""

    def predict(**inputs: Tensor) -> Any:
        with placement:
            outputs = model(*inputs.values())
        return [output(name, value, CALLER) for name, value in outputs.items()]

    # Tracing reads a function's arguments from its signature, so give `predict` one with a parameter for each feed.
    parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=argument)
        for name, argument in as_arguments(arguments).items()
    ]
    predict.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return predict


class Runner:
    """Runs snapshots of one predictor, and keeps their computations so that a runtime compiles each only once."""

    def __init__(self, hosts: Sequence[HostPlacement]) -> None:
        self._hosts = hosts  # which the model's code names, and whose roles a runtime's parties take
        self._computations: dict[Hashable, Computation] = {}
        self._checks: WeakKeyDictionary[Program, PrecisionCheck] = WeakKeyDictionary()

    @cached_property
    def _local_runtime(self) -> Runtime:
        return LocalMooseRuntime(self._hosts)

    def computation(
        self, model: ModelSnapshot, feeds: Sequence[Array], parties: Sequence[str] = PARTIES
    ) -> Computation:
        """Return the computation in which `parties` apply the model to feeds of these dtypes."""
        dtypes = model.interface.dtypes(feeds)
        key = (model.interface.dtype, model.private, *dtypes, *parties)
        if key not in self._computations:
            function = prediction_function(model.outputs, model.placement, [Argument(CALLER, each) for each in dtypes])
            self._computations[key] = Computation(function, dict(zip(self._hosts, parties, strict=True)))
        return self._computations[key]

    def trace(
        self, model: ModelSnapshot, feeds: Sequence[Array], parties: Sequence[str] = PARTIES, caller: str = CLIENT
    ) -> Graph:
        """Return the model's logical graph for feeds of these dtypes and shapes."""
        computation = self.computation(model, feeds, parties)
        return computation.trace(computation.abstract(as_arguments(feeds)), caller=caller)

    def prepare(self, model: ModelSnapshot, batch: Inputs, first_row: int, runtime: Runtime) -> tuple[Program, Inputs]:
        """Check one batch in the clear, and return the program of the first dtype that suits it, with its arguments."""
        own = model.interface.dtype

        def try_dtype(dtype: DType) -> tuple[tuple[Program, Inputs], bool]:
            candidate = model if dtype == own else model.in_dtype(dtype)
            feeds = candidate.interface.feeds(batch, first_row)
            arguments = as_arguments(feeds)
            computation = self.computation(candidate, feeds, parties_among(runtime.identities))
            program = runtime.compile(computation, **arguments)
            # A program that debug/hosting.py has moved to a stand-in host runs in the clear, and checks its own ranges.
            if any(map(is_stand_in, program.graphs)):
                return (program, arguments), True
            if program not in self._checks:
                self._checks[program] = PrecisionCheck(program.logical, dtype, model.adapts)
            return (program, arguments), self._checks[program].keeps_labels(arguments)

        return first_suitable(dict.fromkeys([own, *SPLITS]) if model.adapts else [own], try_dtype)

    def run(
        self,
        model: ModelSnapshot,
        inputs: Inputs,
        prepare: _Prepare,
        runtime: Runtime | None = None,
        first_row: int = 0,
    ) -> Result:
        """Run the model on checked inputs, in as many batches as they need. Errors count the rows from `first_row`."""
        runtime = runtime or self._local_runtime
        if runtime.local is None:
            raise ConfigurationError("A prediction needs a local host for the client.")

        def run_batch(batch: Inputs, start: int) -> Result:
            program, arguments = prepare(batch, first_row + start, runtime)
            result = runtime.run(program, **arguments)
            return replace(result, outputs=model.interface.finished(result.outputs))

        return in_batches(inputs, model.batch_rows(inputs), run_batch)
