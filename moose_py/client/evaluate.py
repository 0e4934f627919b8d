"""Two shortcuts need no runtime: `evaluate` tries a function on secret shares, and `compile` runs nothing."""

from __future__ import annotations

from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

from moose_py.artifacts.program import Program, compile_program
from moose_py.client.local import LocalMooseRuntime
from moose_py.client.runtime import CLIENT, as_computation
from moose_py.compiler.target import Target
from moose_py.dsl.computation import Argument, Computation
from moose_py.dsl.tensor import Tensor
from moose_py.dsl.tracer import user_location
from moose_py.errors import TraceError
from moose_py.ir.dtypes import REAL, DType, as_dtype, fixed
from moose_py.ir.placements import host_placement, replicated_placement
from moose_py.ops.shapes import identity
from moose_runtime.storage import describe

_DEFAULT_DTYPE = fixed(14, 23)
_OWNER = host_placement(CLIENT)
_SHARED = replicated_placement("rep", [host_placement(name) for name in ("alice", "bob", "carole")])


def compile(computation: Computation, arguments: dict[str, Any] | None = None, target: Target | None = None) -> Program:
    """Compile a computation for the shapes of some arguments, without running anything.

    Args:
        computation: A function decorated with `computation`.
        arguments: Its arguments by name. Of an array, only the shape counts.
        target: The compiler's settings.

    Returns:
        The program, which knows its rounds, its bytes and who learns what.

    Raises:
        TraceError: The computation cannot run. Or it needs a runtime, to ask for the type of a stored value or to
            count the mask of a `select`; use `runtime.compile` then.

    Example:
        >>> alice, bob = pm.host_placement("alice"), pm.host_placement("bob")
        >>> @pm.computation
        ... def send(x: pm.Argument(alice, pm.float64)):
        ...     return pm.identity(x, placement=bob)
        >>> program = pm.compile(send, {"x": np.zeros(10)})
        >>> program.rounds, program.bytes_by_link
        (1, {('alice', 'bob'): 80})
    """
    abstract = as_computation(computation).abstract(computation.bind(**(arguments or {})))
    return compile_program(computation.trace(abstract), target or Target())


def evaluate(
    function: Callable[..., Any],
    /,
    *arrays: Any,
    dtype: DType | str = _DEFAULT_DTYPE,
    clear: bool = False,
    target: Target | None = None,
    **options: Any,
) -> Any:
    """Run a function of tensors on secret shares of some arrays, and return its results as NumPy arrays.

    The three parties are threads of this process, with real shares and messages. So this shows what an op computes,
    and hides nothing from this process. To keep data private, write a `computation` and run it on workers.

    Args:
        function: An op, or any function that takes a tensor for each array and returns one tensor or several.
        *arrays: Arrays, nested lists or numbers.
        dtype: The dtype that arrays of floats take. Integers and booleans keep their own.
        clear: Whether to run on one host without sharing, where `dtype` may also be a float dtype.
        target: The compiler's settings.
        **options: Passed on to `function` as they are, and so are public.

    Returns:
        An array, or a tuple of arrays if `function` returns a tuple or a list. Fixed point comes back as float64.

    Raises:
        InputError: An array does not hold numbers or booleans.
        RangeError: A value does not fit `dtype`.
        TraceError: `function` cannot take such tensors, or returns something else than tensors.

    Example:
        >>> pm.evaluate(pm.sigmoid, [0.0, 2.0]).round(3)
        array([0.5  , 0.881])
        >>> pm.evaluate(lambda x, y: pm.sum(x * y), [1, 2], [3, 4])
        array(11)
        >>> pm.evaluate(pm.sum, [[1.0, 2.0], [3.0, 4.0]], axis=0, dtype=pm.float64, clear=True)
        array([4., 6.])
    """
    if isinstance(function, Computation):
        raise TraceError("A computation has placements of its own, so run it with `pm.LocalMooseRuntime(...).run`.")
    if not callable(function):
        raise TraceError(f"`evaluate` takes a function of tensors first, not {type(function).__name__}.")
    real = _real_dtype(dtype, clear)
    returns_several = False

    def body(**operands: Tensor) -> list[Tensor]:
        nonlocal returns_several
        with _OWNER if clear else _SHARED:
            result = function(*map(identity, operands.values()), **options)
        returns_several = isinstance(result, tuple | list)
        results = result if returns_several else [result]
        for each in results:
            if not isinstance(each, Tensor):
                raise TraceError(f"The function must return tensors, not {type(each).__name__}.")
        return [identity(each, placement=_OWNER) for each in results]

    # A computation reads its arguments' owners and dtypes from the function's signature, so `body` is given one.
    vars(body)["__signature__"] = Signature([_parameter(f"x{i}", array, real) for i, array in enumerate(arrays)])
    computation = Computation(body)
    computation.location = user_location()
    with LocalMooseRuntime(_SHARED.hosts, target=target) as runtime:
        outputs = tuple(runtime.run(computation, *arrays).outputs.values())
    return outputs if returns_several else outputs[0]


def _real_dtype(dtype: DType | str, clear: bool) -> DType:
    """Return the dtype that arrays of floats take, and refuse one that they cannot."""
    real = as_dtype(dtype)
    if real.kind not in REAL:
        raise TraceError(
            f"dtype= is what arrays of floats take, so it is a fixed or a float dtype, not {real}. "
            "For another, pass a NumPy array of that dtype."
        )
    if real.is_float and not clear:
        raise TraceError(f"{real} cannot be shared. Use a dtype such as {_DEFAULT_DTYPE}, or pass clear=True.")
    return real


def _parameter(name: str, array: Any, real: DType) -> Parameter:
    """Return the computation's parameter for an array, which takes the dtype `real` if it holds floats."""
    own = as_dtype(describe(array, f"Argument `{name}`").dtype)
    argument = Argument(_OWNER, real if own.is_float else own)
    return Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, annotation=argument)
