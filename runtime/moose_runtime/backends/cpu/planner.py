"""Which instructions to run together.

Work for the machine is put off until a kernel or an effect needs one of its results. All that has gathered is then cut
into groups that each pass over memory once.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import groupby

from moose_runtime.backends.cpu import compact
from moose_runtime.backends.cpu.assembler import Group
from moose_runtime.backends.cpu.batch import CHUNK, Batch
from moose_runtime.backends.cpu.operations import DRAW, VIEWS, Work, as_view, as_work
from moose_runtime.backends.cpu.pool import MOST_POOLED_BYTES, Pool
from moose_runtime.backends.cpu.sends import joined
from moose_runtime.backends.cpu.stretch import Opening, Stretch
from moose_runtime.backends.cpu.views import StridedView
from moose_runtime.graph import Instruction
from moose_runtime.values import Layout

Fused = Batch | Pool | Opening | Stretch

_MOST_OVERDUE_BYTES = 32 << 20  # of arrays that would be free by now, had no work been put off
_MOST_WORK = 512  # which bounds the registers


def _groups(pending: Sequence[Work], layouts: Sequence[Layout]) -> tuple[list[Group], set[int]]:
    """In an order in which they can run, and the results that pass between them. Work goes as late as it can."""
    readers: dict[int, list[tuple[int, int, bool]]] = defaultdict(list)  # depth, size, and whether it reads in order
    groups: dict[tuple[int, int], Group] = defaultdict(list)
    shared = set()
    for work in reversed(pending):
        base = work.out.base
        is_whole = work.size == math.prod(layouts[base].shape)
        depths = [
            (depth, is_whole and in_order and size == work.size) for depth, size, in_order in readers.get(base, ())
        ]
        own = max((depth + (not joins) for depth, joins in depths), default=0)
        if not (is_whole and depths) or any(depth != own for depth, _ in depths):
            shared.add(base)
        groups[-own, work.size].append(work)
        for x in work.operands:
            readers[x.base].append((own, work.size, x.strides is None))
    return [groups[key][::-1] for key in sorted(groups)], shared


class _Planner:
    def __init__(self, instructions: Sequence[Instruction]) -> None:
        self.steps: list[tuple[int, Instruction] | Batch | Pool] = []
        self._instructions, self._layouts = instructions, [each.layout for each in instructions]
        self._last_use = list(range(len(instructions)))  # also through views
        for position in reversed(range(len(instructions))):
            step = instructions[position]
            reach = self._last_use[position] if step.kernel in VIEWS else position
            for index in step.inputs:
                self._last_use[index] = max(self._last_use[index], reach)
        self._views: list[StridedView] = []
        self._unmade: set[int] = set()  # views that no kernel has needed as arrays
        self._pools: dict[tuple[int, str], Pool] = {}
        self._pending: list[Work] = []
        self._unwritten: set[int] = set()
        self._held: set[int] = set()  # what the pending work needs in memory
        self._freed = Counter[int]()  # and its bytes, by their last use
        self._overdue = 0
        for position, step in enumerate(instructions):
            self._add(position, step)
            self._overdue += self._freed.pop(position, 0)
            if self._overdue > _MOST_OVERDUE_BYTES or len(self._pending) >= _MOST_WORK:
                self._flush(position + 1)
        self._flush(len(instructions))

    def _add(self, position: int, step: Instruction) -> None:
        own, work = StridedView(position, 0, step.layout.shape, None), []
        operands, layouts = [self._views[i] for i in step.inputs], [self._layouts[i] for i in step.inputs]
        if 0 not in step.layout.shape:
            if view := as_view(step, operands):
                self._views.append(view)
                self._unmade.add(position)
                return
            is_computed = (self._views[i].base != i or i in self._unwritten for i in step.inputs)
            if step.kernel != "random.draw" or not any(is_computed):  # a batch draws first, under whole arrays
                work = as_work(step, own, operands, layouts)
        if work and work[0].opcode == DRAW and step.layout.nbytes <= MOST_POOLED_BYTES:
            self._views.append(self._pooled(position, step))
            self._unmade.add(position)
            return
        self._views.append(own)
        if not work:
            if step.inputs or step.kernel != "send" or self._last_use[position] > position:
                self._call(position)
            return
        self._pending += work
        self._unwritten.add(position)
        for each in work:
            for x in (*each.operands, each.out):
                is_whole = x.strides is None and each.size == math.prod(self._layouts[x.base].shape)
                if not (is_whole and x.base in self._unwritten):
                    self._hold(x.base)

    def _hold(self, base: int) -> None:
        if base not in self._held and base < len(self._instructions):  # a pool is small
            self._held.add(base)
            self._freed[self._last_use[base]] += self._layouts[base].nbytes

    def _pooled(self, position: int, step: Instruction) -> StridedView:
        (key,), (dtype, shape) = step.inputs, step.layout
        if (pool := self._pools.get((key, dtype))) is None or pool.is_full:
            pool = self._pools[key, dtype] = Pool(position, key, len(self._layouts), dtype)
            self._layouts.append(step.layout)  # for its dtype
            self.steps.append(pool)
        return StridedView(pool.results[0], pool.add(step.attributes["nonce"], step.layout), shape, None)

    def _call(self, position: int) -> None:
        inputs = self._instructions[position].inputs
        if any(self._views[index].base in self._unwritten for index in inputs):
            self._flush(position)
        for index in inputs:
            chain = []
            while index in self._unmade:
                self._unmade.remove(index)
                chain.append((index, self._instructions[index]))
                (index,) = self._instructions[index].inputs
            self.steps += reversed(chain)
        self.steps.append((position, self._instructions[position]))

    def _flush(self, position: int) -> None:
        groups, kept = _groups(self._pending, self._layouts)
        kept.update(base for base in self._unwritten if self._last_use[base] >= position)
        begun: set[int] = set()
        for is_large, run in groupby(groups, lambda group: group[0].size > CHUNK):
            for together in [[group] for group in run] if is_large else [list(run)]:
                self.steps.append(batch := Batch(together, kept, begun, self._layouts))
                begun.update(batch.results)
        self._pending, self._unwritten, self._held, self._freed, self._overdue = [], set(), set(), Counter(), 0


def plan(instructions: Sequence[Instruction]) -> Sequence[tuple[int, Instruction] | Fused]:
    """Return fused steps, and the instructions that are left with their positions. Effects keep their order.

    The instructions must have passed `check_layouts`.
    """
    if not (instructions := joined(instructions)):
        return []
    return compact.plan(instructions) if compact.is_small(instructions) else _Planner(instructions).steps
