"""A view says where a value's elements lie, so that slicing, transposing and broadcasting take no work in a run."""

from __future__ import annotations

from typing import NamedTuple

from moose_runtime.values import Shape

StridedAxes = tuple[tuple[int, int], ...]  # the length and the stride of each, innermost first


def _dense_strides(shape: Shape) -> Shape:
    strides, stride = [], 1
    for length in reversed(shape):
        strides.append(stride)
        stride *= length
    return tuple(reversed(strides))


class StridedView(NamedTuple):
    """A selection of elements of the contiguous array that an allocator calls `base`.

    The offset and the strides count elements. A method takes what the layout rule of the kernel of its name allows, so
    a view never reaches outside its base.
    """

    base: int
    offset: int
    shape: Shape
    strides: Shape | None  # None if the elements are in order, with no gaps

    @property
    def _strides(self) -> Shape:
        return _dense_strides(self.shape) if self.strides is None else self.strides

    @property
    def axes(self) -> StridedAxes:
        """Return the fewest axes that describe the same elements in the same order, innermost first.

        Each is a length and a stride. A dense (2, 3) gives ((6, 1),), and its transpose gives ((2, 3), (3, 1)).
        """
        merged: list[tuple[int, int]] = []
        for length, stride in zip(reversed(self.shape), reversed(self._strides), strict=True):
            if merged and stride == merged[-1][0] * merged[-1][1]:  # it goes on where the axis inside it ends
                merged[-1] = merged[-1][0] * length, merged[-1][1]
            elif length > 1:
                merged.append((length, stride))
        return tuple(merged)

    def _derived(self, offset: int, shape: Shape, strides: Shape) -> StridedView:
        """Return another view of the same base, without strides if its elements lie in a row."""
        view = StridedView(self.base, offset, shape, strides)
        axes = view.axes
        return view._replace(strides=None) if not axes or (len(axes) == 1 and axes[0][1] == 1) else view

    def slice(self, axis: int, start: int, count: int, step: int) -> StridedView:
        shape, strides = list(self.shape), list(self._strides)
        offset = self.offset + start * strides[axis]
        shape[axis], strides[axis] = count, strides[axis] * step if count > 1 else 0
        return self._derived(offset, tuple(shape), tuple(strides))

    def transpose(self, axes: Shape) -> StridedView:
        strides = self._strides
        return self._derived(self.offset, tuple(self.shape[i] for i in axes), tuple(strides[i] for i in axes))

    def broadcast_to(self, shape: Shape) -> StridedView:
        if shape == self.shape:
            return self
        added = len(shape) - len(self.shape)
        strides = (stride if length > 1 else 0 for length, stride in zip(self.shape, self._strides, strict=True))
        return self._derived(self.offset, shape, (0,) * added + tuple(strides))

    def reshape(self, shape: Shape) -> StridedView | None:
        """Return the same elements in another shape, or None if that takes a copy.

        From the innermost on, each new axis must divide what remains of one of the merged `axes`.
        """
        if self.strides is None:
            return self._replace(shape=shape)
        axes, strides = list(reversed(self.axes)), []
        for length in reversed(shape):
            remaining, stride = axes.pop() if length > 1 else (1, 0)
            if remaining % length:
                return None
            strides.append(stride)
            if remaining > length:
                axes.append((remaining // length, stride * length))
        return self._replace(shape=shape, strides=tuple(reversed(strides)))
