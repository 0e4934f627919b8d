"""The public names: `import moose_py as pm`."""

from __future__ import annotations

from typing import Any

from moose_py import predictors
from moose_py.analysis.privacy.proof import Proof
from moose_py.artifacts.program import Program, compile_program
from moose_py.client.dry_runs import DryRun
from moose_py.client.evaluate import evaluate
from moose_py.client.local import LocalMooseRuntime
from moose_py.client.processes import LocalWorkers
from moose_py.client.remote import GrpcMooseRuntime
from moose_py.client.runtime import Result, Stats, as_computation
from moose_py.compiler.target import Target
from moose_py.deployment.cluster import connect
from moose_py.dsl.boundary import constant, load, output, save
from moose_py.dsl.ciphers import encrypt, split_key
from moose_py.dsl.computation import Argument, Computation, computation
from moose_py.dsl.current import get_current_runtime, set_current_runtime
from moose_py.dsl.tensor import FUNCTIONS, Tensor
from moose_py.dsl.vtypes import (
    AesKeyType,
    AesTensorType,
    BytesType,
    FloatType,
    IntType,
    ShapeType,
    StringType,
    TensorType,
    UnitType,
    ValueType,
)
from moose_py.errors import ModelError, PrivacyError, TraceError
from moose_py.frontends.stablehlo import from_jax, from_stablehlo
from moose_py.ir.dtypes import (
    DType,
    bool_,
    fixed,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from moose_py.ir.placements import (
    get_current_placement,
    host_placement,
    mirrored_placement,
    replicated_placement,
)
from moose_runtime.errors import (
    BusyError,
    CancelledError,
    ConfigurationError,
    DomainError,
    InputError,
    MooseError,
    ProgramError,
    RangeError,
    RefusedError,
    StorageError,
    UnreachableError,
)


def compile(computation: Computation, arguments: dict[str, Any] | None = None, target: Target | None = None) -> Program:
    """The program for these arguments' shapes, with its rounds, its bytes and who learns what. Nothing runs."""
    abstract = as_computation(computation).abstract(computation.bind(**(arguments or {})))
    return compile_program(computation.trace(abstract), target or Target())


# fmt: off
__all__ = [
    "AesKeyType",
    "AesTensorType",
    "Argument",
    "BusyError",
    "BytesType",
    "CancelledError",
    "Computation",
    "ConfigurationError",
    "DType",
    "DomainError",
    "DryRun",
    "FloatType",
    "GrpcMooseRuntime",
    "InputError",
    "IntType",
    "LocalMooseRuntime",
    "LocalWorkers",
    "ModelError",
    "MooseError",
    "PrivacyError",
    "Program",
    "ProgramError",
    "Proof",
    "RangeError",
    "RefusedError",
    "Result",
    "ShapeType",
    "Stats",
    "StorageError",
    "StringType",
    "Target",
    "Tensor",
    "TensorType",
    "TraceError",
    "UnitType",
    "UnreachableError",
    "ValueType",
    "bool_",
    "compile",
    "computation",
    "connect",
    "constant",
    "encrypt",
    "evaluate",
    "fixed",
    "float32",
    "float64",
    "from_jax",
    "from_stablehlo",
    "get_current_placement",
    "get_current_runtime",
    "host_placement",
    "int8",
    "int16",
    "int32",
    "int64",
    "load",
    "mirrored_placement",
    "output",
    "predictors",
    "replicated_placement",
    "save",
    "set_current_runtime",
    "split_key",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
]
# fmt: on
__all__.extend(FUNCTIONS)  # the ops, which importing the compiler has registered
globals().update(FUNCTIONS)
