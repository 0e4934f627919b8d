"""Seeded draws of dimension numbers and window attributes, against JAX. Each batch is one program."""

import jax
import numpy as np
import pytest
from jax import lax

from tests.frontends.stablehlo.oracle import agrees
from tests.placements import alice, rep
from tests.repeats import repeat


class Draw:
    def __init__(self, seed):
        self.rng, self.inputs = np.random.default_rng(seed), {}

    def integer(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def integers(self, low, high, count):
        return [self.integer(low, high) for _ in range(count)]

    def order(self, count):
        return self.rng.permutation(count).tolist()

    def secret(self, array):
        self.inputs[name := f"input{len(self.inputs)}"] = array
        return lambda v: getattr(v, name)

    def reals(self, shape):
        return self.secret((self.rng.integers(-8, 9, shape) / 4).astype(np.float32))

    def indices(self, array, axis):
        """Secret, public, or with only their first component public."""
        secret, kind = self.secret(array), self.integer(0, 3)
        if kind == 1 and array.shape[axis] > 1:
            return lambda v: lax.concatenate(
                [array.take([0], axis), lax.slice_in_dim(secret(v), 1, None, 1, axis)], axis
            )
        return secret if kind else lambda v: array


def _windows(draw):
    """What gather and scatter share: an operand's axes, windows on it, and where they start, also out of bounds."""
    rank = draw.integer(1, 3)
    shape, axes = draw.integers(1, 4, rank), draw.order(rank)
    batching = axes[: draw.integer(0, rank - 1)]
    indexed = axes[len(batching) :][: draw.integer(1, rank)]
    sizes = [1 if axis in batching else draw.integer(1, size) for axis, size in enumerate(shape)]
    collapsed = tuple(axis for axis in range(rank) if axis not in batching and sizes[axis] == 1 and draw.integer(0, 2))
    places = draw.order(len(batching) + draw.integer(0, 2))
    batch = draw.integers(1, 3, len(places))
    for axis, place in zip(batching, places, strict=False):
        batch[place] = shape[axis]
    kept = [size for axis, size in enumerate(sizes) if axis not in (*collapsed, *batching)]
    offsets = tuple(sorted(draw.order(len(batch) + len(kept))[: len(kept)]))
    pairs = sorted(zip(batching, places, strict=False))
    numbers = offsets, collapsed, tuple(indexed), tuple(a for a, _ in pairs), tuple(b for _, b in pairs)
    starts = np.stack([draw.rng.integers(-1, shape[axis] - sizes[axis] + 2, batch) for axis in indexed], -1)
    result = [(kept if axis in offsets else batch).pop(0) for axis in range(len(batch) + len(kept))]
    return draw.reals(shape), starts.astype(np.int8), numbers, sizes, result


def gather(draw):
    x, starts, numbers, sizes, _ = _windows(draw)
    indices, numbers = draw.indices(starts, starts.ndim - 1), lax.GatherDimensionNumbers(*numbers)
    return lambda v: lax.gather(x(v), indices(v), numbers, sizes, mode="promise_in_bounds")


def scatter(draw):
    x, starts, numbers, _, shape = _windows(draw)
    indices, numbers = draw.indices(starts, starts.ndim - 1), lax.ScatterDimensionNumbers(*numbers)
    kind = draw.rng.choice(["add", "add", "max", "min", "mul", "sub", "set", "apply"])
    if kind == "apply":
        return lambda v: lax.scatter_apply(x(v), indices(v), lambda a: 1 - 2 * a, numbers, update_shape=shape)
    # Which of several writes stays is up to the backend, so all write the same.
    updates = draw.reals(() if kind == "set" else shape)
    function = lax.scatter if kind == "set" else getattr(lax, f"scatter_{kind}")
    return lambda v: function(x(v), indices(v), jax.numpy.broadcast_to(updates(v), shape), numbers)


def _sliding(draw, count, least_padding):
    """Lengths, and a window with its strides, padding, and the dilations of the operand and of the window."""
    padding = [(draw.integer(least_padding, 2), draw.integer(0, 2))[:: draw.rng.choice([1, -1])] for _ in range(count)]
    lengths, window, *rest = (draw.integers(*limits, count) for limits in [(2, 5), (1, 3), (1, 2), (1, 2), (1, 2)])
    return lengths, window, rest[0], padding, *rest[1:]


def convolution(draw):
    count, groups, by_batch = draw.integer(1, 2), draw.integer(1, 2), draw.integer(0, 1)
    lengths, window, *attributes = _sliding(draw, count, -1)
    batch, channels, filters = draw.integers(1, 2, 3)
    counts = (1, groups) if by_batch else (groups, 1)
    numbers = lax.ConvDimensionNumbers(*(tuple(draw.order(count + 2)) for _ in range(3)))
    shapes = [batch * counts[1], channels * counts[0], *lengths], [filters * groups, channels, *window]
    x, w = (draw.reals(np.take(shape, np.argsort(spec))) for shape, spec in zip(shapes, numbers, strict=False))
    return lambda v: lax.conv_general_dilated(x(v), w(v), *attributes, numbers, *counts)


def dot_general(draw):
    batch, depth = (draw.integers(1, 3, draw.integer(0, 2)) for _ in range(2))
    shapes = [[*batch, *depth, *draw.integers(1, 3, draw.integer(0, 2))] for _ in range(2)]
    orders = [draw.order(len(shape)) for shape in shapes]
    x, y = (draw.reals([shape[at] for at in np.argsort(order)]) for shape, order in zip(shapes, orders, strict=True))
    numbers = [order[len(batch) :][: len(depth)] for order in orders], [order[: len(batch)] for order in orders]
    return lambda v: lax.dot_general(x(v), y(v), numbers)


def _largest_and_its_partner(a, b):
    wins = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] > b[1]))
    return lax.select(wins, a[0], b[0]), lax.select(wins, a[1], b[1])


def reduce_window(draw):
    lengths, window, *attributes = _sliding(draw, draw.integer(1, 3), -1)
    x, y, kind = draw.reals(lengths), draw.reals(lengths), draw.integer(0, 3)
    if kind == 3:
        return lambda v: lax.reduce_window((x(v), y(v)), (-9.0, 0.0), _largest_and_its_partner, window, *attributes)
    start, operator = [(0.0, lax.add), (-np.inf, lax.max), (np.inf, lax.min)][kind]
    # A window that holds only padding gives the infinity, which fixed point cannot return.
    return lambda v: lax.reduce_window(x(v), start, operator, window, *attributes).clip(-99, 99)


def select_and_scatter(draw):
    lengths, window, strides, *_ = _sliding(draw, draw.integer(1, 2), 0)
    x = draw.reals(lengths)

    def loss(x):
        pooled = lax.reduce_window(x, -np.inf, lax.max, window, strides, "SAME")
        return (pooled * np.arange(1, pooled.size + 1, dtype=np.float32).reshape(pooled.shape)).sum()

    return lambda v: jax.grad(loss)(x(v))


OPS = {gather: 5, scatter: 5, convolution: 6, dot_general: 6, reduce_window: 4, select_and_scatter: 1}


@pytest.mark.parametrize(
    ("seed", "placement"), [(0, rep), *(repeat(seed, rep if seed < 4 else alice) for seed in range(1, 30))]
)
def test_random_attributes(seed, placement):
    draw = Draw(seed)
    cases = {f"{op.__name__} {number}": op(draw) for op, count in OPS.items() for number in range(count)}
    agrees(cases, draw.inputs, placement=placement)
