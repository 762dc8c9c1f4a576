"""Kernels that sum along an axis: softmax, layer normalisation and means."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from infersweep_tvm.kernels.activations import exp, quick_exp
from infersweep_tvm.kernels.base import WORTH_THREADS, Kernel, Output, Schedule
from infersweep_tvm.kernels.code import (
    CHAINS,
    Buffer,
    Code,
    Read,
    ceil_div,
    fold,
    offset_in,
    spans,
    splat,
    unravel,
    vector_start,
)
from infersweep_tvm.kernels.layout import Axes, extent_of
from infersweep_tvm.library import Expr, tirx


@dataclass(frozen=True)
class Rowwise(Kernel):
    """Reduces each row of contiguous values. A layer norm's scale and shift are its epilogue."""

    kind: Literal["softmax", "attention weights", "normalise", "mean"]
    rows: Axes
    width: int
    offset: int
    epsilon: float = 0

    @property
    def columns(self) -> int:
        return 1 if self.kind == "mean" else self.width

    @property
    def block_sizes(self) -> Sequence[int]:
        return [self.width] * (self.kind == "normalise")

    def write(self, code: Code, schedule: Schedule, inputs: Sequence[Buffer], out: Output) -> None:
        rows, width = extent_of(self.rows), self.width
        for row in code.loop(
            rows, parallel=3 * rows * width >= WORTH_THREADS * code.processor.lanes
        ):
            start = code.let(self.offset + offset_in(self.rows, row))

            def read(column: Expr, lanes: int, start: Expr = start) -> Expr:
                return inputs[0].load(start + column, lanes)

            if self.kind in ("softmax", "attention weights"):
                powers = code.scratch(width)
                scale = exponentiate(code, width, read, powers, 0, self.kind == "softmax")
                for column, lanes in spans(code, width):
                    out.store(row, column, powers.load(column, lanes) * scale)
                continue
            mean = code.let(fold(code, width, read, operator.add, 0.0) / float(width))
            if self.kind == "mean":
                out.store(row, 0, mean)
                continue

            def squared(column: Expr, lanes: int, read: Read = read, mean: Expr = mean) -> Expr:
                deviation = code.let(read(column, lanes) - mean)
                return deviation * deviation

            variance = fold(code, width, squared, operator.add, 0.0) * (1 / width)
            scale = code.let(1.0 / tirx.sqrt(variance + self.epsilon))
            with out.patch(row, 0, width) as patch:
                for column, lanes in spans(code, width):
                    patch.store(0, column, (read(column, lanes) - mean) * scale)


@dataclass(frozen=True)
class ColumnMean(Kernel):
    """A mean that keeps the contiguous axis, such as global pooling with channels last."""

    rows: Axes
    over: Axes
    width: int
    offset: int

    @property
    def columns(self) -> int:
        return self.width

    def write(self, code: Code, schedule: Schedule, inputs: Sequence[Buffer], out: Output) -> None:
        lanes, count = code.processor.lanes_for(self.width), extent_of(self.over)
        extents = extent_of(self.rows), ceil_div(self.width, lanes)
        *outer, (extent, stride) = self.over or ((1, 0),)
        chains = next(n for n in range(2 * CHAINS, 0, -1) if extent % n == 0)
        threaded = 4 * math.prod(extents) * count >= WORTH_THREADS
        for piece in code.loop(math.prod(extents), parallel=threaded):
            row, vector = unravel(piece, extents)
            column = code.let(vector_start(vector, lanes, self.width))
            start = code.let(self.offset + offset_in(self.rows, row) + column)
            sums = [code.register(splat(0.0, lanes)) for _ in range(chains)]
            for _, at in code.nest((*outer, (extent // chains, stride * chains))):
                for chain, total in enumerate(sums):
                    total.set(total.value + inputs[0].load(start + at + chain * stride, lanes))
            out.store(row, column, sum((t.value for t in sums[1:]), sums[0].value) / float(count))


def exponentiate(
    code: Code, width: int, read: Read, out: Buffer, at: Expr, keeps_tiny: bool = False
) -> Expr:
    """Stores a softmax's numerators, and returns the factor that makes them sum to 1.

    `keeps_tiny` keeps very small values, which a later logarithm needs. In a matmul they add
    nothing, and are slow.
    """
    function = exp if keeps_tiny else quick_exp
    largest = fold(code, width, read, tirx.max, -math.inf)

    def power(column: Expr, lanes: int) -> Expr:
        value = code.let(function(code, code.let(read(column, lanes) - largest)))
        out.store(at + column, value)
        return value

    return code.let(1.0 / fold(code, width, power, operator.add, 0.0))
