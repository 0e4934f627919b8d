"""The kinds of file that can be run, compiled, inspected and debugged."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from moose_py.artifacts.program import Program
from moose_py.artifacts.program_file import MAGIC
from moose_py.cli.arguments import Slot, read_arguments, read_shape
from moose_py.cli.files import read_inputs
from moose_py.cli.notices import saying_warnings
from moose_py.cli.predict import as_stated
from moose_py.cli.request import Request, assignments, column_list
from moose_py.cli.scripts import python_names
from moose_py.cli.workers import compile_kernels
from moose_py.compiler.target import Target
from moose_py.debug.subject import Bench, Subject, around_model
from moose_py.dsl.boundary import CALLER, output
from moose_py.dsl.computation import Argument, Computation
from moose_py.dsl.tensor import Tensor
from moose_py.dsl.vtypes import ShapeType, StringType
from moose_py.frontends.stablehlo import from_stablehlo
from moose_py.ir.dtypes import DType, as_dtype
from moose_py.predictors import Predictor, from_onnx
from moose_runtime.errors import ConfigurationError, InputError
from moose_runtime.storage import formats

_FOR_IMPORTS = ("dtype", "private", "columns", "max_iterations")
_TABLE_SUFFIXES = (*formats.SUFFIXES, ".tsv")
_MLIR_SUFFIXES = (".mlir", ".mlirbc", ".stablehlo")
_MLIR = re.compile(rb"ML\xefR|(\xef\xbb\xbf)?\s*(//|#|\"?(builtin\.)?module|\"?func\.func)")


@dataclass(frozen=True)
class LoadedSource:
    name: str
    what: Computation | Program | Predictor
    arguments: Any  # a dict by name, or a predictor's rows
    target: Target
    is_real: bool = True  # or else zeros stand for some arguments
    rebuild: Callable[[DType], Computation] | None = None  # for a module

    @property
    def is_imported(self) -> bool:
        """Whether its parties are just any three."""
        return self.rebuild is not None or isinstance(self.what, Predictor)


def _refuse(request: Request, kind: str, *options: str) -> None:
    if given := [option for option in options if getattr(request, option)]:
        flag = "shape" if given[0] == "shapes" else given[0].replace("_", "-")
        raise ConfigurationError(f"--{flag} is not for {kind}.")


def _arguments(request: Request, slots: Mapping[str, Slot]) -> tuple[dict[str, Any], bool]:
    return read_arguments(slots, request.inputs, request.shapes, request.last_row_is_data, request.is_dry_run)


def _function(request: Request, path: Path, name: str, target: Target) -> LoadedSource:
    names = python_names(path)
    if isinstance(model := names.get(name), Predictor) or (isinstance(model, type) and issubclass(model, Predictor)):
        model = model() if isinstance(model, type) else model
        return _model(request, name, as_stated(model, request.dtype, request.private), target)
    _refuse(request, "a computation, which sets its own dtypes and owners", *_FOR_IMPORTS)
    found = {key: each for key, each in names.items() if isinstance(each, Computation)}
    if (name := name or (next(iter(found)) if len(found) == 1 else "")) not in found:
        has = f"Write {path.name}:NAME, with one of {', '.join(found)}." if found else "It has no @pm.computation."
        raise InputError(f"{path.name} has no computation {name!r}. {has}" if name else f"{path.name}: {has}")
    computation = found[name]

    def slot(key: str, argument: Argument) -> Slot:
        needed = computation.signature.parameters[key].default is inspect.Parameter.empty
        if argument.vtype in (StringType(), ShapeType()):
            return Slot(None, "text" if argument.vtype == StringType() else "shape", needed)
        return Slot(argument.shape, "tensor", needed)

    slots = {key: slot(key, argument) for key, argument in computation.arguments.items()}
    arguments, is_real = _arguments(request, slots)
    return LoadedSource(f"{path.name}:{name}", computation, arguments, target, is_real)


def _program(request: Request, path: Path) -> LoadedSource:
    _refuse(request, "a program, which is compiled already", *_FOR_IMPORTS, "rounding", "network", "shapes")
    program = Program.load(path)
    slots = {name: Slot(node.type.shape) for name, node in program.logical.named("argument").items()}
    arguments, _ = _arguments(request, slots)
    return LoadedSource(path.name, program, arguments, program.target)


def _wrapped(path: Path, max_iterations: int | None, dtype: DType) -> Computation:
    """The caller shares the module's inputs, and alone learns its results."""
    module = from_stablehlo(path, dtype=dtype, max_iterations=max_iterations)

    def function(**inputs: Tensor) -> Any:
        with Predictor.replicated:
            results = module(*inputs.values())
        several = results if isinstance(results, tuple | list) else [results]
        return [output(f"output_{number}", value, CALLER) for number, value in enumerate(several)]

    arguments = [
        Argument(CALLER, port.dtype if np.dtype(port.dtype).kind in "biu" else dtype, shape=port.shape)
        for port in module.inputs
    ]
    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [inspect.Parameter(f"input_{n}", keyword, annotation=each) for n, each in enumerate(arguments)]
    vars(function)["__signature__"] = inspect.Signature(parameters)
    return around_model(Computation(function), path.name)


def _module(request: Request, path: Path, target: Target) -> LoadedSource:
    _refuse(request, "a StableHLO module", "private", "columns", "storage")
    if not (dtype := as_dtype(request.dtype or Predictor.dtype)).is_fixedpoint:
        raise ConfigurationError(
            f"Shares hold a dtype such as fixed(24, 40), not {dtype}. Try --on-host --numbers float."
        )
    rebuild = partial(_wrapped, path, request.max_iterations)
    computation = rebuild(dtype)
    slots = {name: Slot(each.shape) for name, each in computation.arguments.items()}
    arguments, is_real = _arguments(request, slots)
    return LoadedSource(path.name, computation, arguments, target, is_real, rebuild)


def _blank_rows(predictor: Predictor, shapes: Sequence[str]) -> dict[str, Any]:
    """One row, or as many as the model was exported for, unless a shape is given."""
    given, ports = (
        assignments(shapes, "--shape NAME=4,3"),
        {port.name: port for port in predictor.interface.client.inputs},
    )
    if unknown := given.keys() - ports.keys():
        raise InputError(f"The model has no input {min(unknown)!r}. It has {', '.join(map(repr, ports))}.")
    rows = {}
    for name, port in ports.items():
        if name not in given and (port.shape is None or None in port.shape[1:]):
            raise InputError(f"The model leaves the shape of {name!r} open. Give an input, or --shape {name}=...")
        shape = read_shape(given[name]) if name in given else [size or 1 for size in port.shape or ()]
        rows[name] = np.broadcast_to("" if port.dtype == object else 0, shape)
    return rows


def _model(request: Request, name: str, predictor: Predictor, target: Target) -> LoadedSource:
    _refuse(request, "a model", "storage", "max_iterations")
    ports = [port.name for port in predictor.interface.client.inputs]
    if not request.inputs and request.shapes is not None:
        return LoadedSource(name, predictor, _blank_rows(predictor, request.shapes), target, False)
    if len(request.inputs) == 1 and not request.shapes:
        port, _, file = request.inputs[0].partition("=")
        takes_table = len(ports) == 1 and len(predictor.interface.client.inputs[0].shape or (0, 0)) == 2
        if port not in ports or (takes_table and file.lower().endswith(_TABLE_SUFFIXES)):
            path = Path(file if port in ports else request.inputs[0])
            client, columns = predictor.interface.client, column_list(request.columns)
            with saying_warnings():
                rows, _ = read_inputs(path, client, columns, None, request.last_row_is_data)
            return LoadedSource(name, predictor, rows, target)
    _refuse(request, "several inputs", "columns")
    slots = {port.name: Slot(port.shape) for port in predictor.interface.client.inputs}
    rows, is_real = _arguments(request, slots)
    return LoadedSource(name, predictor, rows, target, is_real)


def load(request: Request) -> LoadedSource:
    path, name = request.file_and_name
    try:
        with path.open("rb") as file:
            start = file.read(256)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    compile_kernels()
    chosen: dict[str, Any] = {key: str(each) for key in ("rounding", "network") if (each := getattr(request, key))}
    suffix, target = path.suffix.lower(), Target(**chosen)
    if suffix == ".py":
        return _function(request, path, name, target)
    if start.startswith(MAGIC) or suffix == ".moose":
        return _program(request, path)
    if suffix in _MLIR_SUFFIXES or (suffix != ".onnx" and _MLIR.match(start)):
        return _module(request, path, target)
    if path.name.lower().endswith((*_TABLE_SUFFIXES, ".npy", ".npz")):
        raise InputError(f"{path.name} is data. The computation, model or program comes first, and then its inputs.")
    return _model(request, path.name, from_onnx(path, request.dtype, private=request.private), target)


def check_storage_hosts(request: Request, job: LoadedSource) -> None:
    """Before anything runs, since what is saved for a misspelt host would be lost."""
    if request.storage:
        graph = Subject.of(job.what, job.arguments, Bench(request.folders, job.target)).graph
        request.check_hosts({host for placement in graph.placements for host in placement.hosts})


def for_hosts(job: LoadedSource, computation: Computation, identities: Sequence[str]) -> Computation:
    """An imported model takes any three workers for its parties."""
    ours = Predictor.replicated.hosts
    if not job.is_imported or set(ours) <= set(identities):
        return computation
    if len(identities) != 3:
        raise ConfigurationError(f"{job.name} needs a cluster of three workers, or one that has {', '.join(ours)}.")
    return computation.with_role_map(dict(zip(ours, identities, strict=True)))
