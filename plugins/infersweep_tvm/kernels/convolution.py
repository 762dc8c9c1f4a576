"""Convolutions of any rank, grouped or not: as a direct product, or by Winograd's method."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from infersweep.serving.tensors import Shape
from infersweep_tvm.kernels.base import WORTH_THREADS, Kernel, Output, Schedule, Weights
from infersweep_tvm.kernels.code import Buffer, Code, ceil_div, splat, unravel, vector_start, within
from infersweep_tvm.kernels.formula import Operand
from infersweep_tvm.kernels.layout import Layout, merged
from infersweep_tvm.kernels.product import Product
from infersweep_tvm.kernels.winograd import Winograd
from infersweep_tvm.library import tirx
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

    @property
    def columns(self) -> int:
        return self.filters

    def default(self, processor: Processor) -> Schedule:
        winograd = self._winograd and self._winograd.default(processor)
        return winograd or self._direct.default(processor)

    def space(self, processor: Processor) -> list[Schedule]:
        winograd = self._winograd.space(processor) if self._winograd else []
        return winograd + self._direct.space(processor)

    def pack(self, weights: Weights, schedule: Schedule, processor: Processor) -> Weights:
        """Packs weights of shape [filter, channel, *window]."""
        if self._winograd and "winograd" in schedule:
            return self._winograd.pack(weights, schedule, processor)
        by_group = weights.reshape(self.groups, -1, *weights.shape[1:])
        ordered = by_group.transpose(0, *(axis + 1 for axis in self._depth_order), 1)
        matrices = ordered.reshape(self.groups, -1, self.filters // self.groups)
        return self._direct.pack(matrices, schedule, processor)

    def write(self, code: Code, schedule: Schedule, inputs: Sequence[Buffer], out: Output) -> None:
        if self._winograd and "winograd" in schedule:
            self._winograd.write(code, schedule, inputs, out)
        else:
            source = inputs[0] if self._padded is self.source else self._pad(code, inputs[0])
            self._direct.write(code, schedule, [source, *inputs[1:]], out)

    @cached_property
    def _winograd(self) -> Winograd | None:
        window = self.window
        plain = window.strides == window.dilation == (1, 1) and self.groups == 1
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
    def _direct(self) -> Product:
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
        )

    def _pad(self, code: Code, source: Buffer) -> Buffer:
        """Copies the source into a zero-padded buffer, line by line along the innermost axis."""
        padded, copy = self._padded, code.scratch(self._padded.size)
        *outer, last = padded.order
        before, sizes, strides = (
            (0, 0, *self.window.padding),
            self.source.shape,
            self.source.strides,
        )
        length, source_length = padded.shape[last], sizes[last]
        lines = padded.size // length
        for line in code.loop(lines, parallel=padded.size >= WORTH_THREADS * code.processor.lanes):
            digits = unravel(line, [padded.shape[axis] for axis in outer])
            index = {
                axis: code.let(digit - before[axis])
                for axis, digit in zip(outer, digits, strict=True)
            }
            inside = code.let(within(*((index[axis], sizes[axis]) for axis in outer)))
            with code.when(length > source_length or tirx.Not(inside)):
                lanes = code.processor.lanes_for(length)
                for vector in code.loop(ceil_div(length, lanes)):
                    copy.store(
                        line * length + vector_start(vector, lanes, length), splat(0.0, lanes)
                    )
            with code.when(inside):
                start = self.source.offset + sum(index[axis] * strides[axis] for axis in outer)
                lanes = code.processor.lanes_for(source_length)
                for vector in code.loop(ceil_div(source_length, lanes)):
                    at = vector_start(vector, lanes, source_length)
                    value = source.load(start + at * strides[last], lanes, strides[last])
                    copy.store(line * length + before[last] + at, value)
        return copy
