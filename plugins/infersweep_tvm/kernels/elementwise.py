"""Element-wise and concatenation kernels.

An element-wise kernel only runs its epilogue. With an empty formula, it copies a tensor to another
layout.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from infersweep_tvm.kernels.base import WORTH_THREADS, Kernel, Output, Schedule
from infersweep_tvm.kernels.code import Buffer, Code, ceil_div, splat, vector_start


@dataclass(frozen=True)
class Elementwise(Kernel):
    rows: int
    width: int

    @property
    def columns(self) -> int:
        return self.width

    def write(self, code: Code, schedule: Schedule, inputs: Sequence[Buffer], out: Output) -> None:
        lanes = code.processor.lanes_for(self.width)
        vectors = ceil_div(self.width, lanes)
        threaded = self.rows * vectors >= WORTH_THREADS
        by_rows = self.rows >= 4 * code.processor.threads or bool(out.writer)
        for row in code.loop(self.rows, parallel=threaded and by_rows):
            with out.patch(row, 0, self.width) as patch:
                for vector in code.loop(vectors, parallel=threaded and not by_rows):
                    patch.store(0, vector_start(vector, lanes, self.width), splat(0.0, lanes))


@dataclass(frozen=True)
class Concatenation(Kernel):
    """Joins dense inputs row by row. It takes no epilogue."""

    rows: int
    widths: tuple[int, ...]

    @property
    def columns(self) -> int:
        return sum(self.widths)

    def write(self, code: Code, schedule: Schedule, inputs: Sequence[Buffer], out: Output) -> None:
        threaded = self.rows * self.columns >= WORTH_THREADS * code.processor.lanes
        for row in code.loop(self.rows, parallel=threaded):
            for index, (part, width) in enumerate(zip(inputs, self.widths, strict=True)):
                lanes = code.processor.lanes_for(width)
                for vector in code.loop(ceil_div(width, lanes)):
                    at = vector_start(vector, lanes, width)
                    out.store(
                        row, sum(self.widths[:index]) + at, part.load(row * width + at, lanes)
                    )
