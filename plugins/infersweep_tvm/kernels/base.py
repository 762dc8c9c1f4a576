"""What every kernel provides."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infersweep.serving.tensors import Shape, format_shape
from infersweep_tvm.kernels.code import Buffer, Code, lanes_of
from infersweep_tvm.kernels.formula import Formula
from infersweep_tvm.library import Expr
from infersweep_tvm.target import Processor

Schedule = dict[str, int]
Weights = NDArray[np.float32]

OWN_KERNEL = "infersweep.kernel"
_OPAQUE = 8  # the op_pattern that Relax fuses with nothing
WORTH_THREADS = 2_000
"""The vector operation count below which starting threads costs more than it saves."""


@dataclass(frozen=True)
class Output:
    """Applies the epilogue to a kernel's results, and stores them."""

    buffer: Buffer
    columns: int
    epilogue: Formula
    operands: Sequence[Buffer]

    def store(self, row: Expr, column: Expr, value: Expr) -> None:
        code = self.buffer.code
        row, column = code.let(row), code.let(column)
        result = self.epilogue.evaluate(code, self.operands, row, column, lanes_of(value), value)
        self.buffer.store(row * self.columns + column, result)

    def prefetch(self, row: Expr, column: Expr) -> None:
        """Prefetches output lines: stores that miss the cache wait in turn, prefetches overlap."""
        self.buffer.prefetch(row * self.columns + column, to_write=True)
        for operand, buffer in zip(self.epilogue.operands, self.operands, strict=True):
            if operand.column_stride == 1 and any(stride for _, stride in operand.rows):
                buffer.prefetch(operand.at(row, column))


class Kernel(ABC):
    """A frozen dataclass that holds a computation's sizes. Its output is rows of columns."""

    @property
    @abstractmethod
    def columns(self) -> int: ...

    @abstractmethod
    def write(self, code: Code, schedule: Schedule, inputs: Sequence[Buffer], out: Output) -> None:
        """The packed weights, if there are any, are the last input."""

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

    def pack(self, weights: Weights, schedule: Schedule, processor: Processor) -> Weights:
        """Lays constant weights out in the order that the schedule reads them."""
        return weights


@dataclass(frozen=True)
class Workload:
    """A kernel with its epilogue and its buffers' sizes. Equal ones are built and tuned once."""

    kernel: Kernel
    epilogue: Formula
    inputs: tuple[int, ...]
    weights: Shape | None
    operands: tuple[int, ...]
    output: int

    @cached_property
    def name(self) -> str:
        hashed = hashlib.sha256(json.dumps(repr(self)).encode())  # stored records use these names
        return f"{type(self.kernel).__name__.lower()}_{hashed.hexdigest()[:12]}"

    @property
    def sizes(self) -> str:
        """The sizes as a profile shows them."""
        weights = f" from {format_shape(self.weights)}" if self.weights else ""
        return f"{self.output // self.kernel.columns}x{self.kernel.columns}{weights}"

    def function(self, schedule: Schedule, processor: Processor, packed: Weights | None) -> Any:
        code = Code(processor)
        input_sizes = [*self.inputs, *([] if packed is None else [packed.size])]
        inputs, operands = (
            [Buffer(code, n) for n in sizes] for sizes in (input_sizes, self.operands)
        )
        output = Buffer(code, self.output)
        out = Output(output, self.kernel.columns, self.epilogue, operands)
        self.kernel.write(code, schedule, inputs, out)
        attributes = {OWN_KERNEL: True, "op_pattern": _OPAQUE, "tirx.noalias": True}
        return code.function([*inputs, *operands, output]).with_attr(attributes)


def packing(schedule: Schedule) -> object:
    """The knobs that decide how weights are laid out."""
    return schedule.get("vectors"), schedule.get("winograd")


def distance(schedule: Schedule, other: Schedule) -> int:
    return len(schedule.items() - other.items())


def grid(**choices: Sequence[int]) -> Iterator[Schedule]:
    for values in product(*(dict.fromkeys(options) for options in choices.values())):
        yield dict(zip(choices, values, strict=True))
