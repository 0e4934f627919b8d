"""Translates calls, branches and loops. Nothing is skipped on the strength of a secret value."""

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


def _map_leaves(function: Callable[..., Tensor], *values: Value) -> Any:
    """Apply a function to the tensors at the same place in values that may be nested tuples."""
    if isinstance(values[0], list):
        return [_map_leaves(function, *parts) for parts in zip(*values, strict=True)]
    return function(*values)


@handles("call", reads="callee")
@handles("composite", reads="decomposition")
def call(op: OpCall, *arguments: Value) -> tuple[Value, ...]:
    """Inline the callee. Its ops that have no line of their own get that of the call."""
    interpreter = replace(op.interpreter, caller=op.interpreter.location_of(op.operation))
    return tuple(interpreter.run(interpreter.program.functions[str(op.operation.callee)], arguments, {}))


def _branch(op: OpCall, conditions: list[Tensor]) -> tuple[Value, ...]:
    """Return the results of the first region whose condition holds, or else of the last."""
    decided = [number(each) for each in conditions]
    last = decided.index(True) if True in decided else len(conditions)
    results = op.region(last)()
    for position in reversed(range(last)):
        if decided[position] is None:
            results = _map_leaves(partial(ops.where, conditions[position]), op.region(position)(), results)
    return tuple(results)


@handles("if")
def if_(op: OpCall, condition: Tensor) -> tuple[Value, ...]:
    return _branch(op, [condition])


@handles("case")
def case(op: OpCall, index: Tensor) -> tuple[Value, ...]:
    """Run the region at `index`, or the last one if there is no such region."""
    count, node = len(op.operation.regions), index.node
    if count == 2 and node.op == "cast" and node.inputs[0].type.dtype.is_boolean:  # how JAX writes `cond`
        return _branch(op, [ops.logical_not(Tensor(node.inputs[0]))])
    return _branch(op, [index == position for position in range(count - 1)])


def _counted_iterations(op: OpCall, state: list[Value]) -> int:
    """Return how often `for (i = a; i < b; i += c)` runs, so that a long one is refused at once; else 0."""
    test, body = op.operation.regions
    makers = {each.results[0]: each for each in (*test.operations, *body.operations) if each.results}

    def constant(value: int) -> Any:
        """Return the public number that a value of the loop holds in every iteration, or else None."""
        if value in makers:
            return makers[value].attributes["value"].item() if makers[value].name == "constant" else None
        return number(op.scope[value]) if value in op.scope and value not in test.arguments else None

    less = makers.get(test.results[0])
    if not less or less.attributes.get("comparison_direction") != "LT" or less.operands[0] not in test.arguments:
        return 0
    position = test.arguments.index(less.operands[0])
    add = makers.get(body.results[position])
    if not add or add.name != "add" or add.operands[0] != body.arguments[position] or add.operands[1] in body.arguments:
        return 0
    start, end, step = number(state[position]), constant(less.operands[1]), constant(add.operands[1])
    is_counted = all(isinstance(each, int) for each in (start, end, step)) and step > 0
    return (end - start + step - 1) // step if is_counted else 0


@handles("while")
def while_(op: OpCall, *operands: Value) -> tuple[Value, ...]:
    """Unroll a loop.

    Where the condition is secret, the body runs anyway, up to `max_iterations` times, so a counter stays public.
    The result is then chosen by `where`: it is the state at the first test that failed.
    """
    state, bound = list(operands), op.interpreter.max_iterations
    too_long = ModelError(f"The loop runs more than {MOST_ITERATIONS} times, which is the limit for unrolling.")
    if (iterations := _counted_iterations(op, state)) > MOST_ITERATIONS:
        raise too_long
    exits: list[tuple[Tensor, list[Value]]] = []  # each test at which the loop may have ended, and the state then
    unfinished, budget, before = public(True, bool_), op.interpreter.budget, op.interpreter.budget.spent
    for done in range(MOST_ITERATIONS + 1):
        [goes_on] = op.region(0)(*state)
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
        state = op.region(1)(*state)
        if done == 0:  # the others will take about as many ops
            budget.check((iterations - 1) * (budget.spent - before))
    else:
        raise too_long
    for goes_on, earlier in reversed(exits):
        state = _map_leaves(partial(ops.where, goes_on), state, earlier)
    message = f"A loop has not ended after max_iterations={bound}."
    return tuple(_map_leaves(lambda x: primitives.require(x, ops.logical_not(unfinished), message), state))
