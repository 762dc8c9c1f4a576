"""Where a tensor's elements lie in a flat buffer.

Transposing, slicing, broadcasting and most reshaping change only the layout, so they cost nothing,
and a convolution's channels-last output reaches the next one without a pass that tracks it.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from infersweep.serving.tensors import Shape

Axes = tuple[tuple[int, int], ...]
"""The extent and stride of each loop in a nest, outermost first."""


@dataclass(frozen=True)
class Layout:
    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def dense(cls, shape: Shape, order: Sequence[int] | None = None) -> "Layout":
        """`order` lists the axes as they lie in memory, outermost first."""
        strides, step = [0] * len(shape), 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis] = step if shape[axis] > 1 else 0
            step *= shape[axis]
        return cls(shape, tuple(strides))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> tuple[int, ...]:
        axes = range(len(self.shape))
        return tuple(sorted(axes, key=lambda axis: -(self.strides[axis] or math.inf)))

    def axes(self, which: Iterable[int]) -> Axes:
        return merged((self.shape[axis], self.strides[axis]) for axis in which)

    def is_contiguous(self, axis: int) -> bool:
        return self.strides[axis] == 1 or self.shape[axis] == 1

    def transposed(self, order: Sequence[int]) -> "Layout":
        shape, strides = (
            tuple(part[axis] for axis in order) for part in (self.shape, self.strides)
        )
        return Layout(shape, strides, self.offset)

    def broadcast(self, shape: Shape) -> "Layout":
        return Layout(shape, (0,) * (len(shape) - len(self.shape)) + self.strides, self.offset)

    def sliced(self, axis: int, indices: range) -> "Layout":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis] = len(indices)
        strides[axis] *= indices.step if len(indices) > 1 else 0
        return Layout(
            tuple(shape), tuple(strides), self.offset + indices.start * self.strides[axis]
        )

    def reshaped(self, shape: Shape) -> "Layout | None":
        """The layout after a reshape, or None if the reshape needs a copy."""
        runs, strides = list(self.axes(range(len(self.shape)))), []
        for size in reversed(shape):
            if size == 1:
                strides.append(0)
                continue
            extent, stride = runs.pop()
            if extent % size:
                return None
            strides.append(stride)
            if extent > size:
                runs.append((extent // size, stride * size))
        return Layout(shape, tuple(reversed(strides)), self.offset)


def merged(axes: Iterable[tuple[int, int]]) -> Axes:
    """Merges axes, to visit the same elements in as few loops as possible."""
    runs: list[tuple[int, int]] = []
    for extent, stride in axes:
        if runs and runs[-1][1] == extent * stride:
            runs[-1] = runs[-1][0] * extent, stride
        elif extent > 1:
            runs.append((extent, stride))
    return tuple(runs)


def extent_of(axes: Axes) -> int:
    return math.prod(extent for extent, _ in axes)


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)
