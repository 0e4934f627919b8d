"""What every predictor does: share the client's rows, compute on the shares, and reveal to the client alone."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from moose_py import ops
from moose_py.client.local import LocalMooseRuntime
from moose_py.client.runtime import Result, Runtime
from moose_py.compiler.program import Program
from moose_py.dsl.boundary import CALLER, constant, output, parameter
from moose_py.dsl.computation import Argument, Computation
from moose_py.dsl.tensor import Tensor
from moose_py.errors import ModelError
from moose_py.ir.dtypes import DType, as_dtype, fixed, float64
from moose_py.ir.placements import (
    HostPlacement,
    Placement,
    host_placement,
    mirrored_placement,
    replicated_placement,
)
from moose_py.predictors.ranges import HOST, rehearsal
from moose_runtime.errors import ConfigurationError
from moose_runtime.storage import describe

DEFAULT_FIXED_DTYPE, DEFAULT_FLOAT_DTYPE = fixed(24, 40), float64  # PyMoose's

_dtype_of_call: ContextVar[DType] = ContextVar("dtype")
_REHEARSER = LocalMooseRuntime([HOST])


class Predictor:
    """Subclass it and write `predictor_fn`, and if you wish `post_transform`."""

    alice, bob, carole = map(host_placement, ("alice", "bob", "carole"))
    host_placements = (alice, bob, carole)
    replicated = replicated_placement("replicated", host_placements)
    mirrored = mirrored_placement("mirrored", host_placements)

    dtype = fixed(40, 43)  # that `predict` computes in: room for 1e9, and seven digits of 1e-6
    private = False  # whether parameters are kept from the workers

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
        """A weight that is part of the graph, and so is public."""
        weight: Tensor = constant(x, dtype=dtype, placement=plc)
        return weight

    @classmethod
    def handle_output(cls, y: Tensor, prediction_handler: HostPlacement, output_dtype: Any = float64) -> Tensor:
        """Reveal `y` to one host."""
        return ops.cast(y, output_dtype, placement=prediction_handler)

    def predict(self, x: Any, runtime: Runtime | None = None) -> dict[str, Any]:
        """Arrays by output name. With no runtime, the three parties are threads of this process."""
        return self.run(x, runtime).outputs

    def run(self, x: Any, runtime: Runtime | None = None) -> Result:
        """As `predict`, with the time, the traffic and the program."""
        return self._run([x], [self.dtype], runtime)

    def _outputs(self, *inputs: Tensor) -> Mapping[str, Tensor]:
        return {"output_0": self(*inputs)}

    @cached_property
    def _local_runtime(self) -> Runtime:
        return LocalMooseRuntime(self.host_placements)

    @cached_property
    def _computations(self) -> dict[tuple[Any, ...], Computation]:
        return {}

    @cached_property
    def _rehearsals(self) -> WeakKeyDictionary[Program, Program | None]:
        return WeakKeyDictionary()

    def _run(self, inputs: Sequence[Any], dtypes: Sequence[DType], runtime: Runtime | None) -> Result:
        runtime = runtime or self._local_runtime
        ours = [host.name for host in self.host_placements]
        parties = ours if set(ours) <= set(runtime.identities) else runtime.identities
        if len(parties) != 3 or runtime.local is None:
            raise ConfigurationError(
                f"A prediction needs a local host for the client, and three others: any three, or {', '.join(ours)}."
            )
        if (key := (self.dtype, self.private, *dtypes, *parties)) not in self._computations:
            roles = dict(zip(ours, parties, strict=True))
            self._computations[key] = Computation(self._function(dtypes), roles)
        arguments = {f"input_{number}": value for number, value in enumerate(inputs)}
        program = runtime.compile(self._computations[key], **arguments)
        if program not in self._rehearsals:
            self._rehearsals[program] = rehearsal(program.logical)
        if check := self._rehearsals[program]:
            _REHEARSER.run(check, **arguments)
        return runtime.run(program, **arguments)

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
