"""Windows that slide over each channel on its own: depthwise convolution and pooling."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from infersweep_tvm.kernels.base import WORTH_THREADS, Kernel, Output, Schedule, Weights, grid
from infersweep_tvm.kernels.code import Buffer, Code, ceil_div, splat, unravel, vector_start, within
from infersweep_tvm.kernels.convolution import Window
from infersweep_tvm.kernels.layout import Layout
from infersweep_tvm.kernels.tiles import Panels
from infersweep_tvm.library import Expr, tirx
from infersweep_tvm.target import Processor

Taps = dict[int, list[tuple[int, int]]]
"""For each input column of a run: the outputs that read it, each with its place in the window."""


@dataclass(frozen=True)
class Sliding(Kernel):
    """Vectors lie along the channels. Borders get code of their own, so nothing is padded.

    Its schedule:
      run          how many neighbouring outputs are summed in registers
      by_channels  whether threads split the channels, or else the rows
      threaded     whether the work runs in parallel
    """

    kind: Literal["weighted", "max", "mean", "mean with padding"]
    source: Layout
    window: Window

    @property
    def columns(self) -> int:
        return self.source.shape[1]

    def default(self, processor: Processor) -> Schedule:
        width, batch = self.window.positions[1], self.source.shape[0]
        work = batch * math.prod(self.window.positions + self.window.size) * self.columns
        pixels = math.prod(self.window.positions)
        return {
            "run": ceil_div(width, ceil_div(width, 8)),
            "by_channels": pixels < self.columns,
            "threaded": work >= WORTH_THREADS * processor.lanes,
        }

    def space(self, processor: Processor) -> list[Schedule]:
        width = self.window.positions[1]
        longest = processor.registers - self.window.size[1] - 1
        runs = [
            ceil_div(width, ceil_div(width, n)) for n in (2, 4, 6, 8, 10, 14, 20) if n <= longest
        ]
        return list(grid(run=runs, by_channels=[0, 1], threaded=[0, 1]))

    def pack(self, weights: Weights, schedule: Schedule, processor: Processor) -> Weights:
        """Packs weights of shape [channel, 1, *window]."""
        return Panels.of(self.columns, 1, processor).pack(weights.reshape(self.columns, -1).T[None])

    def write(self, code: Code, schedule: Schedule, inputs: Sequence[Buffer], out: Output) -> None:
        lanes = code.processor.lanes_for(self.columns)
        vectors, (height, width) = ceil_div(self.columns, lanes), self.window.positions
        lines = self.source.shape[0] * height
        extents = (vectors, lines) if schedule["by_channels"] else (lines, vectors)
        for piece in code.loop(vectors * lines, parallel=bool(schedule["threaded"])):
            place = [code.let(digit) for digit in unravel(piece, extents)]
            vector, line = place if schedule["by_channels"] else place[::-1]
            channel = code.let(vector_start(vector, lanes, self.columns))
            results = code.scratch(width * lanes)
            for first, repeats, length, taps in self._runs(schedule["run"]):
                for repeat in code.loop(repeats):
                    x = first + repeat * length
                    totals = self._run(code, inputs, line, x, length, taps, vector, channel)
                    for index, total in enumerate(totals):
                        results.store((x + index) * lanes, total)
            for x in code.loop(width):
                out.store(line * width + x, channel, results.load(x * lanes, lanes))

    def _runs(self, run: int) -> Iterator[tuple[int, int, int, Taps]]:
        """Groups runs with the same border pattern. Yields (first output, count, length, taps)."""
        window, width = self.window, self.window.positions[1]

        def pattern(first: int) -> tuple[int, Taps]:
            length = min(run, width - first)
            taps: Taps = {}
            for output in range(length):
                for tap in range(window.size[1]):
                    x = output * window.strides[1] + tap * window.dilation[1] - window.padding[1]
                    if 0 <= first * window.strides[1] + x < self.source.shape[3]:
                        taps.setdefault(x, []).append((output, tap))
            return length, taps

        for (length, taps), group in groupby(range(0, width, run), pattern):
            firsts = list(group)
            yield firsts[0], len(firsts), length, taps

    def _run(
        self,
        code: Code,
        inputs: Sequence[Buffer],
        line: Expr,
        x: Expr,
        length: int,
        taps: Taps,
        vector: Expr,
        channel: Expr,
    ) -> list[Expr]:
        window, lanes = self.window, code.processor.lanes_for(self.columns)
        (rows, columns), (image_stride, _, row_stride, step) = window.size, self.source.strides
        image, y = unravel(line, (self.source.shape[0], window.positions[0]))
        corner = self.source.offset + image * image_stride + x * window.strides[1] * step + channel
        start = splat(-math.inf if self.kind == "max" else 0.0, lanes)
        totals, rows_inside = (
            [code.register(start) for _ in range(length)],
            code.register(splat(0.0, 1)),
        )
        for tap_y in code.loop(rows):
            row = code.let(y * window.strides[0] + tap_y * window.dilation[0] - window.padding[0])
            with code.when(within((row, self.source.shape[2]))):
                rows_inside.set(rows_inside.value + 1.0)
                first_weight = (vector * rows + tap_y) * columns
                weights = [
                    code.let(inputs[1].load((first_weight + tap) * lanes, lanes))
                    for tap in range(columns if self.kind == "weighted" else 0)
                ]
                for offset, readers in sorted(taps.items()):
                    value = code.let(
                        inputs[0].load(corner + row * row_stride + offset * step, lanes)
                    )
                    for output, tap in readers:
                        term, total = value * weights[tap] if weights else value, totals[output]
                        total.set(
                            tirx.max(total.value, term)
                            if self.kind == "max"
                            else term + total.value
                        )
        if self.kind == "mean":
            reads = [output for column in taps.values() for output, _ in column]
            counts = [rows_inside.value * float(reads.count(output)) for output in range(length)]
            return [total.value / count for total, count in zip(totals, counts, strict=True)]
        if self.kind == "mean with padding":
            return [total.value / float(rows * columns) for total in totals]
        return [total.value for total in totals]
