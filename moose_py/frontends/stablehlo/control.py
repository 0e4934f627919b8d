"""Calls, branches and loops. Nothing is skipped on the strength of a value that only a run will know."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from moose_py import ops
from moose_py.compiler.passes.folding import number, public
from moose_py.dsl.tensor import Tensor
from moose_py.errors import ModelError
from moose_py.fixedpoint import primitives
from moose_py.frontends.stablehlo.interpreter import OpCall, Value, handles
from moose_py.ir.dtypes import bool_

MOST_ITERATIONS = 10_000  # of one loop


def _each(function: Callable[..., Tensor], *values: Value) -> Any:
    if isinstance(values[0], list):
        return [_each(function, *parts) for parts in zip(*values, strict=True)]
    return function(*values)


@handles("call", reads="callee")
@handles("composite", reads="decomposition")
def call(site: OpCall, *arguments: Value) -> tuple[Value, ...]:
    interpreter = replace(site.interpreter, caller=site.interpreter.location_of(site.operation))
    return tuple(interpreter.run(interpreter.program.functions[str(site.operation.callee)], arguments, {}))


def _branch(site: OpCall, conditions: list[Tensor]) -> tuple[Value, ...]:
    """The first region whose condition holds, or else the last."""
    decided = [number(each) for each in conditions]
    last = decided.index(True) if True in decided else len(conditions)
    results = site.region(last)()
    for position in reversed(range(last)):
        if decided[position] is None:
            results = _each(partial(ops.where, conditions[position]), site.region(position)(), results)
    return tuple(results)


@handles("if")
def if_(site: OpCall, condition: Tensor) -> tuple[Value, ...]:
    return _branch(site, [condition])


@handles("case")
def case(site: OpCall, index: Tensor) -> tuple[Value, ...]:
    count, node = len(site.operation.regions), index.node
    if count == 2 and node.op == "cast" and node.inputs[0].type.dtype.is_boolean:  # how JAX writes `cond`
        return _branch(site, [ops.logical_not(Tensor(node.inputs[0]))])
    return _branch(site, [index == position for position in range(count - 1)])


def _counted_iterations(site: OpCall, state: list[Value]) -> int:
    """How often `for (i = a; i < b; i += c)` runs, so that a long one is refused at once. 0 for other loops."""
    test, body = site.operation.regions
    makers = {each.results[0]: each for each in (*test.operations, *body.operations) if each.results}

    def constant(value: int) -> Any:
        if value in makers:
            return makers[value].attributes["value"].item() if makers[value].name == "constant" else None
        return number(site.scope[value]) if value in site.scope and value not in test.arguments else None

    less = makers.get(test.results[0])
    if not less or less.attributes.get("comparison_direction") != "LT" or less.operands[0] not in test.arguments:
        return 0
    position = test.arguments.index(less.operands[0])
    add = makers.get(body.results[position])
    if not add or add.name != "add" or add.operands[0] != body.arguments[position] or add.operands[1] in body.arguments:
        return 0
    start, end, step = number(state[position]), constant(less.operands[1]), constant(add.operands[1])
    return -((start - end) // step) if all(isinstance(each, int) for each in (start, end, step)) and step > 0 else 0


@handles("while")
def while_(site: OpCall, *operands: Value) -> tuple[Value, ...]:
    """Past a secret condition the state runs on as if it held, so a counter stays public. Then one state is chosen."""
    state, bound = list(operands), site.interpreter.max_iterations
    too_long = ModelError(f"The loop runs more than {MOST_ITERATIONS} times, which is the limit for unrolling.")
    if (iterations := _counted_iterations(site, state)) > MOST_ITERATIONS:
        raise too_long
    exits: list[tuple[Tensor, list[Value]]] = []
    unfinished, budget, before = public(True, bool_), site.interpreter.budget, site.interpreter.budget.spent
    for done in range(MOST_ITERATIONS + 1):
        [goes_on] = site.region(0)(*state)
        unfinished = ops.logical_and(unfinished, goes_on)
        if number(goes_on) is False:
            break
        if number(goes_on) is None or exits:
            if bound is None:
                raise ModelError(
                    "The condition of this loop depends on the arguments, so it cannot be unrolled without a bound. "
                    "Give the most times that it may run, as max_iterations=."
                )
            if bound > MOST_ITERATIONS:
                raise too_long
            if done >= bound:
                break
            exits.append((goes_on, state))
        state = site.region(1)(*state)
        if done == 0:  # the others will take about as many ops
            budget.check((iterations - 1) * (budget.spent - before))
    else:
        raise too_long
    for goes_on, earlier in reversed(exits):
        state = _each(partial(ops.where, goes_on), state, earlier)
    message = f"A loop has not ended after max_iterations={bound}."
    return tuple(_each(lambda x: primitives.require(x, ops.logical_not(unfinished), message), state))
