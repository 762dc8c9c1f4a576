"""The two ways to keep activations in 8 bits. Kernels read and write floats either way.

`Affine` has one scale for a tensor, from calibration or from the file. `Blocks` has one for each
stretch of a row, which the kernel that produces the values finds while they are still in its cache.
"""

from dataclasses import dataclass
from typing import NamedTuple

from infersweep_tvm.kernels.code import (
    ROUND_TO_INTEGER,
    Buffer,
    Code,
    bits_as,
    cast,
    fold,
    lanes_of,
    quotient,
    spans,
    splat,
)
from infersweep_tvm.library import Expr, tirx

SLACK = 64
"""Bytes after each 8-bit tensor. A step reads whole words, and gives the surplus a zero weight."""
BLOCK_ZERO = 128
TINY = 1e-30


class Affine(NamedTuple):
    """A value is (byte - zero) * scale."""

    scale: float
    zero: int

    @property
    def constants(self) -> tuple[float, ...]:
        """A kernel gets these as an argument, so that layers of one shape share their code."""
        return self.scale, -self.zero * self.scale, 1 / self.scale, self.zero


class AffineBuffer(Buffer):
    def __init__(self, raw: Buffer, constants: Buffer, number: int) -> None:
        self.code, self.dtype, self.tir, self._raw = raw.code, raw.dtype, raw.tir, raw
        values = (self.code.let(constants.load(4 * number + place)) for place in range(4))
        self._scale, self._offset, self._inverse, self._zero = values

    @property
    def raw(self) -> Buffer:
        return self._raw

    def raw_zero(self) -> Expr:
        return cast(self._zero, "uint8")

    def load(self, at: Expr, lanes: int = 1, stride: int = 1) -> Expr:
        whole = cast(cast(self.raw.load(at, lanes, stride), "int32"), "float32")
        return whole * self._scale + self._offset

    def store(self, at: Expr, value: Expr) -> None:
        low, high = (splat(ROUND_TO_INTEGER + end, lanes_of(value)) for end in (0, 255))
        rounded = value * self._inverse + (self._zero + ROUND_TO_INTEGER)
        self.raw.store(at, low_bytes(tirx.min(tirx.max(rounded, low), high)))


@dataclass(frozen=True)
class Blocks:
    """A value is (byte - BLOCK_ZERO) * its block's scale."""

    rows: int
    length: int
    size: int
    """A block's. It divides the length of a row."""
    smoothed: bool = False
    """Whether each column is first multiplied by a factor, and has an offset added."""

    @property
    def count(self) -> int:
        return self.rows * self.length // self.size

    def scale_at(self, code: Code, at: Expr) -> Expr:
        """Where the scale for an element is. Threads that split the columns share no cache line."""
        at = code.let(at)
        row = code.let(quotient(at, self.length))
        return code.let(quotient(at - row * self.length, self.size) * self.rows + row)


@dataclass(frozen=True)
class BlockWriter:
    blocks: Blocks
    values: Buffer
    scales: Buffer
    smoothing: Buffer | None

    def smooth(self, at: Expr, value: Expr) -> Expr:
        if not self.smoothing:
            return value
        length, lanes = self.blocks.length, lanes_of(value)
        return value * self.smoothing.load(at, lanes) + self.smoothing.load(length + at, lanes)

    def write(self, at: Expr, source: Buffer, start: Expr) -> None:
        """Quantizes one block from `source`, and stores it from `at` on."""
        code, size = self.values.code, self.blocks.size

        def read(column: Expr, lanes: int) -> Expr:
            return source.load(start + column, lanes)

        largest = fold(code, size, lambda *place: tirx.abs(read(*place)), tirx.max, TINY)
        self.scales.store(self.blocks.scale_at(code, at), largest * (1 / 127))
        inverse = code.let(127.0 / largest)
        for column, lanes in spans(code, size):
            rounded = read(column, lanes) * inverse + (ROUND_TO_INTEGER + BLOCK_ZERO)
            self.values.store(at + column, low_bytes(rounded))


def low_bytes(rounded: Expr) -> Expr:
    return cast(bits_as(rounded, "int32"), "uint8")
