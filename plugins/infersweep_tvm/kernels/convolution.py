"""Convolutions of any rank, grouped or not: as a direct product, or by Winograd's method."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from infersweep.serving.tensors import Shape
from infersweep_tvm.kernels.base import WORTH_THREADS, Kernel, Output, Schedule, Weights
from infersweep_tvm.kernels.code import Buffer, Code, ceil_div, splat, unravel, vector_start, within
from infersweep_tvm.kernels.formula import Operand
from infersweep_tvm.kernels.integers import Integers
from infersweep_tvm.kernels.layout import Layout, merged
from infersweep_tvm.kernels.product import Product
from infersweep_tvm.kernels.storage import SLACK
from infersweep_tvm.kernels.winograd import Winograd
from infersweep_tvm.library import Expr, tirx
from infersweep_tvm.target import Processor


@dataclass(frozen=True)
class Window:
    """How a window slides: one entry for each spatial axis."""

    size: Shape
    strides: Shape
    dilation: Shape
    padding: Shape
    """The padding at the start of each axis. The padding at the end follows from `positions`."""
    positions: Shape


@dataclass(frozen=True)
class Convolution(Kernel):
    """Reads [batch, channel, *space] in any layout, and writes channels last.

    A schedule is a Product's, or a Winograd's if it has `winograd`.
    """

    source: Layout
    window: Window
    filters: int
    groups: int
    gate: Operand | None = None
    """For a 1x1 convolution: a factor for each image and channel, in a second input."""
    integers: Integers | None = field(default=None, repr=False)

    @property
    def columns(self) -> int:
        return self.filters

    def default(self, processor: Processor) -> Schedule:
        winograd = self._winograd and self._winograd.default(processor)
        return winograd or self.direct.default(processor)

    def space(self, processor: Processor) -> list[Schedule]:
        winograd = self._winograd.space(processor) if self._winograd else []
        return winograd + self.direct.space(processor)

    def pack(self, weights: Any, schedule: Schedule, processor: Processor) -> Weights:
        """Packs weights of shape [filter, channel, *window]."""
        if self._winograd and "winograd" in schedule:
            return self._winograd.pack(weights, schedule, processor)
        matrices = (
            weights.with_values(self.matrices(weights.values))
            if self.integers
            else self.matrices(weights)
        )
        return self.direct.pack(matrices, schedule, processor)

    def matrices(self, weights: Any) -> Any:
        """The weights as the direct product takes them."""
        by_group = weights.reshape(self.groups, -1, *weights.shape[1:])
        ordered = by_group.transpose(0, *(axis + 1 for axis in self._depth_order), 1)
        return ordered.reshape(self.groups, -1, self.filters // self.groups)

    def write(self, code: Code, schedule: Schedule, inputs: Sequence[Buffer], out: Output) -> None:
        if self._winograd and "winograd" in schedule:
            self._winograd.write(code, schedule, inputs, out)
        else:
            source = inputs[0] if self._padded is self.source else self._pad(code, inputs[0])
            self.direct.write(code, schedule, [source, *inputs[1:]], out)

    @cached_property
    def _winograd(self) -> Winograd | None:
        window = self.window
        plain = (
            window.strides == window.dilation == (1, 1) and self.groups == 1 and not self.integers
        )
        if plain and window.size == (3, 3) and self.source.is_contiguous(1):
            return Winograd(self.source, window.padding, window.positions, self.filters)
        return None

    @cached_property
    def _padded(self) -> Layout:
        """The source itself if no window reaches past it, else a copy with a border of zeros."""
        window, (batch, channels, *space) = self.window, self.source.shape
        parts = zip(window.positions, window.strides, window.size, window.dilation, strict=True)
        reach = [(count - 1) * stride + (size - 1) * gap + 1 for count, stride, size, gap in parts]
        sizes = [
            max(r, size + pad) for r, size, pad in zip(reach, space, window.padding, strict=True)
        ]
        if sizes == space:
            return self.source
        return Layout.dense((batch, channels, *sizes), self.source.order)

    @cached_property
    def _depth_order(self) -> list[int]:
        return [axis for axis in self._padded.order if axis > 0]

    @cached_property
    def direct(self) -> Product:
        window, (batch, channels, *_) = self.window, self.source.shape
        image, channel, *space = self._padded.strides
        steps = [stride * step for stride, step in zip(space, window.strides, strict=True)]
        gaps = [stride * gap for stride, gap in zip(space, window.dilation, strict=True)]
        depth = [(channels // self.groups, channel), *zip(window.size, gaps, strict=True)]
        images, pixels = [(batch, image)], list(zip(window.positions, steps, strict=True))
        groups = [(self.groups, channels // self.groups * channel)]
        return Product(
            rows=merged(pixels if self.gate else images + pixels),
            depth=merged(depth[axis - 1] for axis in self._depth_order),
            width=self.filters // self.groups,
            offset=self._padded.offset,
            batch=merged(images if self.gate else groups),
            grouped=not self.gate,
            gate=self.gate,
            integers=self.integers,
        )

    def _pad(self, code: Code, source: Buffer) -> Buffer:
        """Copies the source into a zero-padded buffer, line by line along the innermost axes."""
        padded, sizes, strides = self._padded, self.source.shape, self.source.strides
        raw = source.raw if self.integers else source
        copy = (
            code.scratch(padded.size + SLACK, "uint8")
            if self.integers
            else code.scratch(padded.size)
        )
        zero = code.let(source.raw_zero()) if self.integers else 0.0
        before, (*outer, last) = (0, 0, *self.window.padding), padded.order
        length, filled, margin, step = padded.shape[last], sizes[last], before[last], strides[last]
        if last == 1 and outer[-1] > 1 and strides[outer[-1]] == filled * step:  # a row of pixels
            across = outer.pop()
            length, margin = length * padded.shape[across], length * before[across]
            filled *= sizes[across]
        widest = replace(code.processor, lanes=code.processor.lanes * (4 if self.integers else 1))

        def vectors(extent: int) -> Iterator[tuple[Expr, int]]:
            lanes = widest.lanes_for(extent)
            for vector in code.loop(ceil_div(extent, lanes)):
                yield vector_start(vector, lanes, extent), lanes

        lines = padded.size // length
        for line in code.loop(lines, parallel=padded.size >= WORTH_THREADS * code.processor.lanes):
            digits = unravel(line, [padded.shape[axis] for axis in outer])
            index = {
                axis: code.let(n - before[axis]) for axis, n in zip(outer, digits, strict=True)
            }
            inside = code.let(within(*((index[axis], sizes[axis]) for axis in outer)))
            with code.when(length > filled or tirx.Not(inside)):
                for at, lanes in vectors(length):
                    copy.store(line * length + at, splat(zero, lanes))
            with code.when(inside):
                start = self.source.offset + sum(index[axis] * strides[axis] for axis in outer)
                for at, lanes in vectors(filled):
                    copy.store(
                        line * length + margin + at, raw.load(start + at * step, lanes, step)
                    )
        return copy
