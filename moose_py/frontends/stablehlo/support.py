"""Which ops are taken, and why the others are not. Importing this fills the table of handlers."""

from __future__ import annotations

from functools import cache
from typing import Any

from moose_py.frontends.stablehlo import (  # noqa: F401
    control,
    elementwise,
    indexing,
    linear,
    quantized,
    reductions,
    shapes,
    sorting,
    special,
    windows,
)
from moose_py.frontends.stablehlo.interpreter import HANDLERS, MOST_OPS
from moose_py.frontends.stablehlo.syntax import Operation, Problem, Program, Region, leaves
from moose_py.ir.graph import Location

TOO_DEEP = "its calls or regions are nested too deeply"

_REASONS = {
    "Collectives and replicas have no meaning on one placement": """all_gather all_reduce all_to_all async_done
        async_start async_update collective_broadcast collective_permute cross-replica-sum partition_id
        reduce_scatter replica_id""",
    "Values enter and leave only as arguments and results, so there are no tokens or channels": """after_all
        create_token infeed outfeed recv send""",
    "Complex numbers are not supported": "complex",
    "The FFT needs complex numbers, which are not supported": "fft",
    "The bits that it draws are left to each backend. Pass random values as an argument": """rng rng_bit_generator
        stochastic_convert""",
    "It runs code that the module does not hold. Only those for sharding, top-k and CHLO ops are known": "custom_call",
    "It makes a dynamic shape": "set_dimension_size",
    "It depends on the bits of a float, which fixed point does not have": "next_after",
}
REFUSED = {name: reason for reason, names in _REASONS.items() for name in names.split()}

_DIALECTS = ("stablehlo", "mhlo", "chlo")
_OTHER_NAMES = {"func.call": "call", "sdy.sharding_constraint": "copy", "mhlo.topk": "top_k"}
_ANNOTATIONS = ("Sharding", "annotate_device_placement", "LayoutConstraint")
_WITH_SCALAR_BODIES = ("map", "reduce", "reduce_window", "scatter", "select_and_scatter", "sort")


def _bare(name: str) -> str:
    dialect, _, rest = name.partition(".")
    rest = rest.removeprefix("broadcast_") if dialect == "chlo" else rest
    return _OTHER_NAMES.get(name) or (rest if dialect in _DIALECTS else f"`{name}`")


def resolved(name: str, attributes: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The handler's name, and the attributes for it. An artifact wraps CHLO ops in composites and custom calls."""
    name = _bare(name)
    inner = str(attributes.get("name" if name == "composite" else "call_target_name"))
    if name == "custom_call" and inner in _ANNOTATIONS:
        return "copy", {}
    if name == "custom_call" and inner == "ApproxTopK":
        [comparator, *_] = attributes.get("called_computations") or [None]
        return "approx_top_k", {**(attributes.get("mhlo.backend_config") or {}), "comparator": comparator}
    if name in ("composite", "custom_call") and inner.startswith(("chlo.", "mhlo.")) and _bare(inner) in HANDLERS:
        return _bare(inner), attributes.get("composite_attributes") or attributes.get("mhlo.attributes") or {}
    return name, attributes


def objection(operation: Operation) -> str | None:
    name = operation.name
    if name == "custom_call":
        target = str(operation.attributes.get("call_target_name"))
        hint = (
            ". Export for the platform 'tpu', or use `from_jax`" if target.startswith(("lapack", "cu", "blas")) else ""
        )
        return f"the custom call {target[:80]!r} runs code that the module does not hold{hint}"
    if name not in HANDLERS:
        reason = REFUSED.get(name, "It is not an op on tensors that is known here")
        return f"{name} is not supported. {reason}"
    types = list(leaves([*operation.operand_types, *operation.types]))
    if name == "bitcast_convert" and any(each.dtype.kind in "fb" for each in types):
        return "bits can be cast only between integers: a float becomes fixed point, whose bits are others"
    return None


def structural_problems(program: Program) -> list[Problem]:
    problems: list[Problem] = []
    entered: set[str] = set()

    @cache
    def inlined(name: str) -> tuple[int, bool]:
        entered.add(name)
        found = measured(program.functions[name])
        entered.remove(name)
        return found

    def measured(region: Region) -> tuple[int, bool]:
        """How many ops it has once its calls are inlined, and whether all are on scalars."""
        count, scalar = 0, True
        for operation in region.operations:
            inner = [measured(each) for each in operation.regions]
            if operation.name in _WITH_SCALAR_BODIES and not all(flag for _, flag in inner):
                problems.append(Problem(operation.location, "its body must work on scalars alone"))
            if (callee := operation.callee) in entered:
                problems.append(Problem(operation.location, f"@{callee} calls itself, so it cannot be inlined"))
            elif callee in program.functions:
                inner.append(inlined(callee))
            elif callee is not None:
                problems.append(Problem(operation.location, f"malformed: there is no function @{callee}"))
            count += 1 + sum(size for size, _ in inner)
            scalar &= all(flag for _, flag in inner) and not any(each.shape for each in leaves([*operation.types]))
        return count, scalar

    if (count := inlined(next(iter(program.functions)))[0]) > MOST_OPS:
        problems.append(Problem(Location(program.name), f"it has {count} ops once inlined; the limit is {MOST_OPS}"))
    return problems
