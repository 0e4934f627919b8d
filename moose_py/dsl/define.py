"""`@op`: one definition gives the public function, the entry in the op table, and the test against NumPy."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from moose_py.dsl.constants import literal
from moose_py.dsl.tensor import FUNCTIONS, Tensor, emit, here
from moose_py.errors import TraceError
from moose_py.ir.dtypes import Kind, bool_, int64
from moose_py.ir.limits import MOST_AXES, MOST_NODES
from moose_py.ir.ops import Op, Rule, register
from moose_py.ir.placements import Placement

Function = Callable[..., Tensor]
Named = TypeVar("Named", bound=Callable[..., Any])


@dataclass(frozen=True)
class CatalogueEntry:
    """What the completeness table and the parity test know about a public op."""

    function: Callable[..., Any]
    accepts: frozenset[Kind]
    reference: Callable[..., Any]
    departure: str = ""  # from the meaning that NumPy, or failing that JAX, gives the name


CATALOGUE: dict[str, CatalogueEntry] = {}


@contextmanager
def on(placement: Placement | None) -> Iterator[None]:
    """What a `placement=` argument means."""
    if placement is not None and not isinstance(placement, Placement):
        raise TraceError(f"placement= takes a placement, not {placement!r}.")
    with placement or nullcontext():
        yield


def as_tensors(values: Sequence[Any]) -> list[Tensor]:
    """Operands on the current placement. Python scalars take the dtype of the first tensor among them."""
    for value in values:
        if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
            raise TraceError("An array is not a tensor. Pass it as an argument, or make it public with `pm.constant`.")
        if not isinstance(value, Tensor | int | float | np.number | np.bool_ | np.ndarray):
            raise TraceError(f"A tensor is needed here, not {type(value).__name__}.")
    dtype = next((value.dtype for value in values if isinstance(value, Tensor)), None)
    if dtype is None:
        raise TraceError("At least one operand must be a tensor; make one with `pm.constant`.")
    return [here(value) if isinstance(value, Tensor) else literal(value, dtype) for value in values]


def _plain(value: Any, what: str, depth: int = 0) -> Any:
    """An attribute as Python's own immutable types."""
    if not isinstance(value, np.generic | np.ndarray | list | tuple | range):
        return value
    count = value.size if isinstance(value, np.generic | np.ndarray) else len(value[: MOST_NODES + 1])
    if count > MOST_NODES or depth >= MOST_AXES:
        raise TraceError(f"{what} may have at most {MOST_NODES:,} entries, nested at most {MOST_AXES} deep.")
    if isinstance(value, np.generic | np.ndarray):
        return _plain(value.tolist(), what, depth + 1)
    return tuple(_plain(item, what, depth + 1) for item in value)


def op(
    rule: Rule | None = None,
    *,
    accepts: frozenset[Kind],
    reference: Callable[..., Any],
    departure: str = "",
    **options: Any,
) -> Callable[[Callable[..., Any]], Function]:
    """Make a public op from its definition in terms of simpler ones.

    Parameters annotated `Tensor` or `Sequence[Tensor]` are operands: they move to the op's placement, and
    their dtype must be of a kind that the op `accepts`. One annotated `Condition` is boolean, an
    `Index` is integers, and an `AnyTensor` is left for the definition to check.

    With a type `rule` the op is a node of the logical graph, and the definition runs when the compiler
    legalizes it; the `options` are the other fields of `Op`. Without one, the definition runs while tracing.
    """

    def decorate(definition: Callable[..., Any]) -> Function:
        name, signature = definition.__name__.rstrip("_"), inspect.signature(definition)
        roles = {key: str(parameter.annotation) for key, parameter in signature.parameters.items()}
        if rule is not None:
            register(Op(name, rule, definition, **options))
        extras = ["placement", *(["method"] if options.get("nonlinear") else [])]

        @functools.wraps(definition)
        def function(*arguments: Any, placement: Placement | None = None, **named: Any) -> Any:
            method = named.pop("method", None) if "method" in extras else None
            if len(arguments) == len(roles) + 1 and isinstance(arguments[-1], Placement):
                arguments, placement = arguments[:-1], arguments[-1]
            try:
                bound = signature.bind(*arguments, **named)
            except TypeError as error:
                raise TraceError(f"`{name}`: {error}.") from None
            bound.apply_defaults()
            with on(placement):
                values = _prepare(name, accepts, roles, bound.arguments)
                if rule is None:
                    return definition(**values)
                values.update({} if method is None else {"method": method})
                operands = [value for value in values.values() if isinstance(value, Tensor)]
                return emit(name, *operands, **{k: v for k, v in values.items() if not isinstance(v, Tensor)})

        more = [inspect.Parameter(extra, inspect.Parameter.KEYWORD_ONLY, default=None) for extra in extras]
        vars(function)["__signature__"] = signature.replace(parameters=[*signature.parameters.values(), *more])
        FUNCTIONS[name] = function
        CATALOGUE[name] = CatalogueEntry(function, accepts, reference, departure)
        return function

    return decorate


def exported(name: str, function: Named) -> Named:
    """A public function that is not an op of its own: another name for one, or one that works on shapes."""
    FUNCTIONS[name] = function
    return function


Condition = Tensor
AnyTensor = Tensor
Index = Tensor


def as_index(value: Any) -> Tensor:
    """Integers, of which an array or a list is public."""
    if not isinstance(value, Tensor):
        with suppress(ValueError):
            array = np.asarray(value)
            if array.dtype.kind in "iu" or not array.size:
                return literal(array, int64)
    elif value.dtype.is_integer:
        return here(value)
    raise TraceError(f"Indices are integers, not {getattr(value, 'dtype', type(value).__name__)}.")


def _prepare(name: str, accepts: frozenset[Kind], roles: dict[str, str], given: dict[str, Any]) -> dict[str, Any]:
    values = dict(given)
    peers = [key for key, role in roles.items() if role == "Tensor"]
    operands = as_tensors([given[key] for key in peers]) if peers else []
    values.update(zip(peers, operands, strict=True))
    for key, role in roles.items():
        if role == "Sequence[Tensor]":
            if not isinstance(given[key], list | tuple):
                raise TraceError(f"`{name}` takes a list of tensors.")
            values[key] = as_tensors(given[key])
            operands += values[key]
        elif role in ("Condition", "AnyTensor"):
            [values[key]] = as_tensors([given[key]])
            if role == "Condition" and values[key].dtype != bool_:
                raise TraceError(f"`{name}` needs a bool `{key}`, not {values[key].dtype}.")
        elif role == "Index":
            values[key] = as_index(given[key])
        elif role not in ("Tensor", "Any"):
            if isinstance(given[key], Tensor):
                raise TraceError(f"The `{key}` of `{name}` must be known while tracing, so it cannot be a tensor.")
            values[key] = _plain(given[key], f"The `{key}` of `{name}`")
    for operand in operands:
        if operand.dtype.kind not in accepts:
            raise TraceError(f"`{name}` takes {' or '.join(sorted(accepts))} tensors, not {operand.dtype}; cast first.")
    return values
