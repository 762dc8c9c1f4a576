"""The register tile at the heart of every matrix product, and how to choose its size."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from infersweep_tvm.kernels.base import Weights
from infersweep_tvm.kernels.code import (
    Buffer,
    Code,
    Register,
    ceil_div,
    offset_in,
    quotient,
    splat,
    vector_start,
)
from infersweep_tvm.kernels.layout import Axes, extent_of
from infersweep_tvm.kernels.steps import FLOAT, Step
from infersweep_tvm.library import Expr
from infersweep_tvm.target import Processor

CACHE_LINE = 16  # floats
_FMAS_IN_FLIGHT = 8  # two units, four cycles each
_TALLEST = 14


@dataclass(frozen=True)
class Panels:
    """The columns of a product, cut into panels of a few vectors."""

    columns: int
    lanes: int
    vectors: int

    @classmethod
    def of(cls, columns: int, vectors: int, processor: Processor) -> "Panels":
        return cls(columns, processor.lanes_for(columns), vectors)

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def count(self) -> int:
        return ceil_div(self.columns, self.width)

    def column(self, panel: Expr, vector: Expr) -> Expr:
        index = panel * self.vectors + vector
        whole = self.columns % self.width == 0
        return index * self.lanes if whole else vector_start(index, self.lanes, self.columns)

    def pack(self, weights: Weights) -> Weights:
        """[group, ..., column] becomes [group, panel, ..., column within the panel]."""
        starts = [self.column(0, vector) for vector in range(self.count * self.vectors)]
        columns = np.add.outer(starts, np.arange(self.lanes)).reshape(self.count, self.width)
        return np.stack([weights.take(panel, axis=-1) for panel in columns], axis=1)


@dataclass(frozen=True)
class Tiles:
    """The rows of a product, cut into tiles whose heights differ by at most one."""

    rows: Axes
    count: int

    @property
    def heights(self) -> range:
        total = extent_of(self.rows)
        return range(total // self.count, ceil_div(total, self.count) + 1)

    def first_row(self, tile: Expr) -> Expr:
        if len(self.heights) == 1:
            return tile * self.heights[0]
        return quotient(tile * extent_of(self.rows), self.count)

    def height(self, tile: Expr) -> Expr:
        if len(self.heights) == 1:
            return self.heights[0]
        return self.first_row(tile + 1) - self.first_row(tile)

    def cases(self, code: Code, tile: Expr) -> Iterator[list[Expr]]:
        """Emits the body once for each tile height. Yields the offset of each row."""
        first = code.let(self.first_row(tile))
        even = len(self.heights) == 1
        for height in self.heights:
            with code.when(self.height(tile) == height):
                extent, stride = self.rows[-1] if self.rows else (1, 0)
                if len(self.rows) <= 1 or (even and extent % height == 0):  # one pointer will do
                    start = code.let(offset_in(self.rows, first))
                    yield [start + row * stride for row in range(height)]
                else:
                    yield [code.let(offset_in(self.rows, first + r)) for r in range(height)]


@dataclass(frozen=True)
class Stream:
    """Prefetches the next weights a little at each step, which hides the memory latency."""

    weights: Buffer
    start: Expr
    """The offset of the weights being read now; the next ones follow them."""
    tile: Expr
    tiles: int
    """How many tiles read these weights, and so share the fetching."""
    ahead: int = 0
    """How far on the next weights are, if they do not follow directly."""

    def fetch(self, step: Expr, steps: int, width: int) -> None:
        share = ceil_div(width, self.tiles)
        at = self.start + (self.ahead or steps * width) + self.tile * (steps * width // self.tiles)
        for line in range(ceil_div(share, CACHE_LINE)):
            self.weights.prefetch(at + step * share + line * CACHE_LINE)


def multiply(
    code: Code,
    panels: Panels,
    left: Buffer,
    rows: list[Expr],
    depth: Axes,
    right: Callable[[Expr, int], Expr],
    into: Buffer,
    at: Expr = 0,
    stream: Stream | None = None,
    resume: Expr = False,
) -> None:
    """Sums one tile of a product in registers, and stores it, or with `resume` adds it.

    `left` is read one float at a time, so it may have any layout. `right` takes the step and the
    vector.
    """
    cells = [(row, vector) for row in range(len(rows)) for vector in range(panels.vectors)]
    # Inlined beside an epilogue, LLVM spills these sums, and the product runs at half its speed.
    with code.apart("tile"):
        zero = splat(0.0, panels.lanes)
        sums = {cell: code.register(zero) for cell in cells}
        places = {(row, v): at + row * panels.width + v * panels.lanes for row, v in cells}
        with code.when(resume):
            for cell, place in places.items():
                sums[cell].set(into.load(place, panels.lanes))
        fetch = (
            partial(stream.fetch, steps=extent_of(depth), width=panels.width) if stream else None
        )
        accumulate(code, FLOAT, sums, left, rows, depth, right, fetch)
        for cell, place in places.items():
            into.store(place, sums[cell].value)


def accumulate(
    code: Code,
    step: Step,
    sums: Mapping[tuple[int, int], Register],
    left: Buffer,
    rows: Sequence[Expr],
    depth: Axes,
    right: Callable[[Expr, int], Expr],
    fetch: Callable[[Expr], None] | None,
) -> None:
    """The innermost loop of every product. `depth` counts steps, and `right` counts words."""
    vectors, words, lanes = len(sums) // len(rows), range(step.words), sums[0, 0].lanes
    for number, offset in code.nest(depth):
        if fetch:
            fetch(number)
        first = number * step.words
        weights = [[code.let(right(first + w, vector)) for w in words] for vector in range(vectors)]
        for row, start in enumerate(rows):
            factors = [code.let(step.left(left, start + offset, word, lanes)) for word in words]
            for vector, own in enumerate(weights):
                sums[row, vector].set(step.add(sums[row, vector].value, factors, own))


def ranked_tiles(
    rows: int, columns: int, processor: Processor, parts: int = 1, step: Step = FLOAT
) -> list[tuple[int, int]]:
    """The (height, vectors) that fit the registers, likely fastest first.

    `parts` is how many threads will share the panels.
    """
    needed = ceil_div(columns, processor.lanes_for(columns))
    costs = {}
    for vectors in range(1, min(needed, 8) + 1):
        fitting = (processor.registers - step.spare) // vectors - step.words
        for most in range(1, min(rows, _TALLEST, fitting) + 1):
            tiles = ceil_div(rows, most)
            height, panels = rows / tiles, ceil_div(ceil_div(needed, vectors), parts)
            # Weights load from a slower cache level.
            fmas, loads = height * vectors, height + 1.5 * vectors
            costs[ceil_div(rows, tiles), vectors] = (
                tiles * panels * (max(fmas, loads, _FMAS_IN_FLIGHT) + 0.15 * loads + 0.3)
            )
    return sorted(costs, key=costs.__getitem__)
