"""What every kernel provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infersweep_tvm.kernels.code import Buffer, Code, lanes_of, quotient
from infersweep_tvm.kernels.formula import Formula
from infersweep_tvm.kernels.storage import BlockWriter
from infersweep_tvm.library import Expr
from infersweep_tvm.target import Processor

Schedule = dict[str, int]
Weights = NDArray[np.float32]

WORTH_THREADS = 2_000
"""The vector operation count below which starting threads costs more than it saves."""


@dataclass(frozen=True)
class Output:
    """Applies the epilogue to a kernel's results, and stores them."""

    code: Code
    buffer: Buffer | None
    """None if the results are read only through `writer`."""
    columns: int
    epilogue: Formula
    operands: Sequence[Buffer]
    writer: BlockWriter | None = None

    def store(self, row: Expr, column: Expr, value: Expr) -> Expr:
        code = self.code
        row, column = code.let(row), code.let(column)
        result = self.epilogue.evaluate(code, self.operands, row, column, lanes_of(value), value)
        if self.buffer:
            self.buffer.store(row * self.columns + column, result)
        return result

    @contextmanager
    def patch(
        self, top: Expr, left: Expr, width: int, height: Expr = 1, tallest: int = 1, step: int = 1
    ) -> Iterator["Patch"]:
        """Stores a few rows, `step` apart, and then quantizes them if that is wanted."""
        code, writer = self.code, self.writer
        kept = code.scratch(tallest * width) if writer else None
        yield (patch := Patch(self, top, step, left, width, kept))
        if not (writer and kept):
            return
        for row in code.loop(height):
            for block in code.loop(width // writer.blocks.size):
                column = code.let(block * writer.blocks.size)
                at = code.let(patch.row_of(row) * self.columns + left + column)
                writer.write(at, kept, row * width + column)

    def prefetch(self, row: Expr, column: Expr) -> None:
        """Prefetches output lines: stores that miss the cache wait in turn, prefetches overlap."""
        for buffer in filter(None, [self.buffer, self.writer.values if self.writer else None]):
            buffer.prefetch(row * self.columns + column, to_write=True)
        for operand, buffer in zip(self.epilogue.operands, self.operands, strict=True):
            if operand.column_stride == 1 and any(stride for _, stride in operand.rows):
                buffer.prefetch(operand.at(row, column))


@dataclass(frozen=True)
class Patch:
    out: Output
    top: Expr
    step: int
    left: Expr
    width: int
    kept: Buffer | None

    def row_of(self, row: Expr) -> Expr:
        return self.top + row * self.step

    def store(self, row: Expr, column: Expr, value: Expr) -> None:
        """`row` counts within the patch, and `column` within the output."""
        out, line = self.out, self.row_of(row)
        result = out.store(line, column, value)
        if out.writer and self.kept:
            length, at = out.writer.blocks.length, line * out.columns + column
            within = column if length == out.columns else at - quotient(at, length) * length
            self.kept.store(
                row * self.width + column - self.left, out.writer.smooth(within, result)
            )


class Kernel(ABC):
    """A frozen dataclass that holds a computation's sizes. Its output is rows of columns."""

    @property
    @abstractmethod
    def columns(self) -> int: ...

    @abstractmethod
    def write(self, code: Code, schedule: Schedule, inputs: Sequence[Buffer], out: Output) -> None:
        """The packed weights, if there are any, are the last input."""

    @property
    def block_sizes(self) -> Sequence[int]:
        """How many columns it can finish at once, and so quantize under one scale. Best first."""
        return ()

    def default(self, processor: Processor) -> Schedule:
        return {}

    def space(self, processor: Processor) -> list[Schedule]:
        """The schedules that tuning may try."""
        return []

    def alternatives(self, processor: Processor) -> list[Schedule]:
        """The distinct schedules in the search space, other than the default."""
        distinct = {frozenset(schedule.items()): schedule for schedule in self.space(processor)}
        distinct.pop(frozenset(self.default(processor).items()), None)
        return list(distinct.values())

    def pack(self, weights: Any, schedule: Schedule, processor: Processor) -> Weights:
        """Lays constant weights out in the order that the schedule reads them."""
        return np.asarray(weights)


def packing(schedule: Schedule) -> object:
    """The knobs that decide how weights are laid out."""
    return schedule.get("vectors"), schedule.get("winograd")


def distance(schedule: Schedule, other: Schedule) -> int:
    return len(schedule.items() - other.items())


def grid(**choices: Sequence[int]) -> Iterator[Schedule]:
    for values in product(*(dict.fromkeys(options) for options in choices.values())):
        yield dict(zip(choices, values, strict=True))
