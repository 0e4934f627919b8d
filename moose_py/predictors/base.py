"""What every predictor does: share the client's rows, compute on the shares, and reveal to the client alone."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np

from moose_py import ops
from moose_py.analysis import calibration, coarse
from moose_py.analysis.precision import SPLITS, PrecisionCheck, first_suitable
from moose_py.artifacts.program import Program
from moose_py.client.local import LocalMooseRuntime
from moose_py.client.processes import PARTIES, parties_among
from moose_py.client.runtime import CLIENT, Result, Runtime
from moose_py.dsl.boundary import CALLER, constant, output, parameter
from moose_py.dsl.computation import Argument, Computation
from moose_py.dsl.tensor import Tensor
from moose_py.errors import ModelError
from moose_py.frontends.onnx import Port
from moose_py.frontends.onnx.client import ClientSide, Feed
from moose_py.ir.dtypes import DType, as_dtype, fixed, float64
from moose_py.ir.graph import Graph
from moose_py.ir.placements import (
    HostPlacement,
    Placement,
    host_placement,
    is_stand_in,
    mirrored_placement,
    replicated_placement,
)
from moose_py.predictors.batches import Inputs, in_batches
from moose_py.predictors.constants import with_hidden_constants
from moose_py.predictors.headers import header_may_be_a_row
from moose_py.predictors.inputs import checked_inputs, column_names, model_inputs
from moose_py.predictors.interface import Interface, Ranges, as_arguments
from moose_runtime.errors import ConfigurationError
from moose_runtime.storage import describe
from moose_runtime.values import Array

DEFAULT_FIXED_DTYPE, DEFAULT_FLOAT_DTYPE = fixed(24, 40), float64  # PyMoose's

_dtype_of_call: ContextVar[DType] = ContextVar("dtype")


class Predictor:
    """Subclass it and write `predictor_fn`, and if you wish `post_transform`."""

    alice, bob, carole = map(host_placement, PARTIES)
    host_placements = (alice, bob, carole)
    replicated = replicated_placement("replicated", host_placements)
    mirrored = mirrored_placement("mirrored", host_placements)

    dtype = fixed(40, 43)  # that `predict` computes in: room for 1e9, and seven digits of 1e-6
    private = False  # whether parameters and constants are kept from the workers
    columns: Sequence[str] | None = None  # by which to match those of a file or a data frame
    input_shape: tuple[int | None, ...] | None = None  # such as (None, 30), if there are no `columns`

    is_tabular = False  # whether it is known to treat each row by itself
    mixes_rows = False  # whether it is known not to
    sample: Inputs | None = None  # that it is calibrated on
    sample_columns: Sequence[str] | None = None
    sample_header_may_be_a_row = False
    _ranges: Ranges = ()
    _calibrated_dtype: DType | None = None
    _dtype_is_stated = False

    def predictor_fn(self, x: Tensor, fixedpoint_dtype: DType) -> Tensor:
        raise ModelError(f"{type(self).__name__} needs a method predictor_fn(x, fixedpoint_dtype).")

    def post_transform(self, y: Tensor) -> Tensor:
        """An override may take the dtype as a second argument."""
        return y

    def __call__(self, x: Tensor, fixedpoint_dtype: Any = None) -> Tensor:
        """The scores or probabilities, on the current placement."""
        dtype = ops.identity(x).dtype if fixedpoint_dtype is None else as_dtype(fixedpoint_dtype)
        transform: Callable[..., Tensor] = self.post_transform
        token = _dtype_of_call.set(dtype)
        try:
            y = self.predictor_fn(ops.cast(x, dtype), dtype)
            return transform(y, dtype) if len(inspect.signature(transform).parameters) > 1 else transform(y)
        finally:
            _dtype_of_call.reset(token)

    def parameter(self, name: str, array: Any, dtype: Any = None) -> Tensor:
        """A weight, in the dtype of the call. If the predictor is `private`, the caller shares it in each run."""
        dtype = _dtype_of_call.get(self.dtype) if dtype is None else as_dtype(dtype)
        describe(array, f"The parameter {name!r}")
        return parameter(array, dtype) if self.private else self.fixedpoint_constant(array, None, dtype)

    @classmethod
    def fixedpoint_constant(cls, x: Any, plc: Placement | None = None, dtype: Any = DEFAULT_FIXED_DTYPE) -> Tensor:
        """A weight that is part of the graph. It is public, except in a `private` predictor's own predictions."""
        weight: Tensor = constant(x, dtype=dtype, placement=plc)
        return weight

    @classmethod
    def handle_output(cls, y: Tensor, prediction_handler: HostPlacement, output_dtype: Any = float64) -> Tensor:
        """Reveal `y` to one host."""
        return ops.cast(y, output_dtype, placement=prediction_handler)

    def predict(self, x: Any, runtime: Runtime | None = None) -> dict[str, Any]:
        """Arrays by output name. With no runtime, the three parties are threads of this process."""
        return self.run(x, runtime).outputs

    def run(self, x: Any, runtime: Runtime | None = None, *, first_row: int = 0) -> Result:
        """As `predict`, with the time, the traffic and the program. Errors count the rows from `first_row`."""
        return self._run(checked_inputs(self.interface.client, x, first_row), runtime, first_row)

    def _run(self, inputs: Inputs, runtime: Runtime | None = None, first_row: int = 0) -> Result:
        runtime = runtime or self._local_runtime
        if runtime.local is None:
            raise ConfigurationError("A prediction needs a local host for the client.")

        def run_batch(batch: Inputs, start: int) -> Result:
            program, arguments = self.prepared(batch, first_row + start, runtime)
            result = runtime.run(program, **arguments)
            return replace(result, outputs=self.interface.finished(result.outputs))

        return in_batches(inputs, self.batch_rows(inputs), run_batch)

    def prepared(self, batch: Inputs, first_row: int, runtime: Runtime) -> tuple[Program, Inputs]:
        """Check one batch, and return the program that suits it, with its arguments."""
        return first_suitable(self._dtypes, lambda dtype: self._in(dtype)._rehearsed(batch, first_row, runtime))

    def _rehearsed(self, batch: Inputs, first_row: int, runtime: Runtime) -> tuple[tuple[Program, Inputs], bool]:
        """The program and its arguments, and whether rounding keeps the labels."""
        feeds = self.interface.feeds(batch, first_row)
        arguments = as_arguments(feeds)
        program = runtime.compile(self._computation(feeds, parties_among(runtime.identities)), **arguments)
        if any(map(is_stand_in, program.graphs)):  # one that is moved to a host checks itself
            return (program, arguments), True
        if program not in self._rehearsals:
            self._rehearsals[program] = PrecisionCheck(program.logical, self.dtype, self.adapts)
        return (program, arguments), self._rehearsals[program].keeps_labels(arguments)

    @property
    def adapts(self) -> bool:
        """Whether rows that its dtype does not suit get another split of the 128-bit ring."""
        return self.is_tabular and not self._dtype_is_stated and self.dtype in SPLITS

    @property
    def dtype_is_chosen(self) -> bool:
        """Whether its dtype follows from its weights or its sample, and so tells something of them."""
        return self.dtype == self._calibrated_dtype and not self._dtype_is_stated

    @property
    def _dtypes(self) -> list[DType]:
        return list(dict.fromkeys([self.dtype, *(SPLITS if self.adapts else ())]))

    def _in(self, dtype: DType) -> Predictor:
        """A copy that shares this one's programs."""
        if dtype == self.dtype:
            return self
        caches = {"_computations": self._computations, "_rehearsals": self._rehearsals}
        return self.variant(dtype=dtype, _dtype_is_stated=self._dtype_is_stated, **caches)

    @property
    def caveats(self) -> list[str]:
        """What may make its results differ from the model's own."""
        return []

    def batch_rows(self, inputs: Inputs) -> int | None:
        """How many rows go through at once, if not all."""
        return None

    def divides(self, x: Any) -> bool:
        """Whether rows like these give the same results in several calls as in one."""
        return self.is_tabular

    def computation(self, x: Any) -> tuple[Computation, dict[str, Array]]:
        """What `predict` would run for these rows as one batch, and its arguments."""
        feeds = self.interface.feeds(model_inputs(self.interface.client, x))
        return self._computation(feeds, PARTIES), as_arguments(feeds)

    def trace(self, feeds: Sequence[Array], parties: Sequence[str] = PARTIES, caller: str = CLIENT) -> Graph:
        computation = self._computation(feeds, parties)
        return computation.trace(computation.abstract(as_arguments(feeds)), caller=caller)

    def calibrate(
        self, sample: Any, keep_dtype: bool = False, *, holds: Callable[[DType], bool] = lambda dtype: True
    ) -> None:
        """From typical rows, choose the 64-bit ring if that is safe, and from now on refuse rows far beyond them."""
        client, self._ranges = self.interface.client, ()
        self.sample = inputs = checked_inputs(client, sample, what="the sample")
        self.sample_columns, self.sample_header_may_be_a_row = column_names(sample), header_may_be_a_row(sample)
        feeds = zip(client.feeds, client.prepare(inputs), strict=True)
        ends = [None if feed.coded or x.dtype.kind != "f" else calibration.extremes(x) for feed, x in feeds]

        def outputs(dtype: DType) -> dict[str, Array]:
            return self.variant(dtype=dtype)._run(calibration.some_rows(inputs)).outputs

        def suits(dtype: DType) -> tuple[DType, bool]:
            other = self.variant(dtype=dtype)
            some = other.interface.feeds(calibration.some_rows(inputs))
            return dtype, PrecisionCheck(other.trace(some), dtype, True).keeps_labels(as_arguments(some)) and holds(
                dtype
            )

        if not keep_dtype and not self._dtype_is_stated and self.dtype in (Predictor.dtype, self._calibrated_dtype):
            wide = first_suitable(SPLITS, suits) if self.is_tabular else Predictor.dtype
            self.dtype = self._calibrated_dtype = calibration.narrower(outputs, wide, holds)
        self._ranges = [None if each is None else coarse.with_headroom(each) for each in ends]

    def variant(self, **attributes: Any) -> Self:
        """A copy with other attributes, such as `private`, or a `dtype`, which then holds for all rows."""
        if "dtype" in attributes:
            attributes = {"_dtype_is_stated": True, **attributes, "dtype": as_dtype(attributes["dtype"])}
        other = copy.copy(self)
        for cache in ("_computations", "_rehearsals"):  # which are of this instance's methods
            vars(other).pop(cache, None)
        vars(other).update(attributes)
        return other

    @property
    def interface(self) -> Interface:
        shape = (None, len(self._columns)) if self._columns else self.input_shape
        client = ClientSide([Port("x", np.dtype(float), shape)], [Feed("x", False)], self._columns)
        return Interface(client, self.dtype, self._ranges)

    @property
    def _columns(self) -> list[str] | None:
        """`columns` may be a data frame's, or an array."""
        return None if self.columns is None else list(map(str, self.columns))

    def _outputs(self, *inputs: Tensor) -> Mapping[str, Tensor]:
        y = self(*inputs)
        return {"output_0": with_hidden_constants(y) if self.private and isinstance(y, Tensor) else y}

    @cached_property
    def _local_runtime(self) -> Runtime:
        return LocalMooseRuntime(self.host_placements)

    @cached_property
    def _computations(self) -> dict[tuple[Any, ...], Computation]:
        return {}

    @cached_property
    def _rehearsals(self) -> WeakKeyDictionary[Program, PrecisionCheck]:
        return WeakKeyDictionary()

    def _computation(self, feeds: Sequence[Array], parties: Sequence[str]) -> Computation:
        dtypes = self.interface.dtypes(feeds)
        if (key := (self.dtype, self.private, *dtypes, *parties)) not in self._computations:
            roles = dict(zip(self.host_placements, parties, strict=True))
            self._computations[key] = Computation(self._function(dtypes), roles)
        return self._computations[key]

    def _function(self, dtypes: Sequence[DType]) -> Callable[..., Any]:
        def predict(**inputs: Tensor) -> Any:
            with self.replicated:
                outputs = self._outputs(*inputs.values())
            return [output(name, value, CALLER) for name, value in outputs.items()]

        vars(predict)["__signature__"] = inspect.Signature(
            [
                inspect.Parameter(f"input_{number}", inspect.Parameter.KEYWORD_ONLY, annotation=Argument(CALLER, dtype))
                for number, dtype in enumerate(dtypes)
            ]
        )
        return predict
