"""Element-wise operators, fused: on their own, or as the epilogue of another kernel."""

from collections.abc import Sequence
from dataclasses import dataclass

from infersweep_tvm.kernels.activations import OPERATORS
from infersweep_tvm.kernels.code import Buffer, Code, offset_in, splat
from infersweep_tvm.kernels.layout import Axes
from infersweep_tvm.library import Expr

Terms = tuple[tuple[str, tuple[int | float, ...]], ...]
"""Operators with their arguments: an int is a value's index, and a float is a constant."""


@dataclass(frozen=True)
class Operand:
    """Where a tensor holds the element for each row and column of the output."""

    rows: Axes
    column_stride: int
    offset: int

    def at(self, row: Expr, column: Expr) -> Expr:
        return self.offset + offset_in(self.rows, row) + column * self.column_stride


@dataclass(frozen=True)
class Formula:
    """Values are numbered: 0 is the kernel's own result, then the operands, then the terms."""

    operands: tuple[Operand, ...] = ()
    terms: Terms = ()

    def evaluate(
        self, code: Code, buffers: Sequence[Buffer], row: Expr, column: Expr, lanes: int, own: Expr
    ) -> Expr:
        values = [code.let(own)]
        for operand, buffer in zip(self.operands, buffers, strict=True):
            value = buffer.load(operand.at(row, column), lanes, operand.column_stride)
            values.append(code.let(value))
        for name, arguments in self.terms:
            vectors = [values[a] if isinstance(a, int) else splat(a, lanes) for a in arguments]
            values.append(code.let(OPERATORS[name](code, *vectors)))
        return values[-1]
