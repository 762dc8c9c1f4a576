"""One head's keys or values, packed as the right factor of a product, in floats or in bytes."""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from operator import add, or_

import numpy as np

from infersweep_tvm.kernels.code import (
    ROUND_TO_INTEGER,
    Buffer,
    Code,
    bits_as,
    cast,
    ceil_div,
    fold,
    offset_in,
    spans,
    splat,
    unravel,
)
from infersweep_tvm.kernels.layout import Layout
from infersweep_tvm.kernels.steps import WORD, Vnni
from infersweep_tvm.kernels.storage import BLOCK_ZERO, TINY, low_bytes
from infersweep_tvm.kernels.tiles import Panels, Tiles, accumulate, multiply
from infersweep_tvm.library import Expr, tirx

_ZERO_BITS = int(np.float32(ROUND_TO_INTEGER).view(np.int32))
Sums = Iterator[tuple[Expr, Expr, Expr]]
"""Tile row, column, and a vector of sums."""


class Head:
    """One head's keys or values, copied into panels of floats."""

    def __init__(
        self, code: Code, source: Buffer, layout: Layout, pair: Expr, vectors: int, tiles: Tiles
    ) -> None:
        self.code, self.tiles, self.depth = code, tiles, layout.shape[2]
        needed = ceil_div(layout.shape[3], code.processor.lanes_for(layout.shape[3]))
        evenly = ceil_div(needed, ceil_div(needed, vectors))
        self.panels = panels = Panels.of(layout.shape[3], evenly, code.processor)
        self.packed = code.scratch(panels.count * self.depth * panels.width)
        start, (*_, down, across) = (
            layout.offset + offset_in(layout.axes([0, 1]), pair),
            layout.strides,
        )
        for index in code.loop(panels.count * panels.vectors):
            panel, vector = unravel(index, (panels.count, panels.vectors))
            corner = code.let(start + panels.column(panel, vector) * across)
            for step in code.loop(self.depth):
                value = source.load(corner + step * down, panels.lanes, across)
                self.packed.store(self._at(panel, step, vector), value)

    def times(self, tile: Expr, left: Buffer, start: Expr, strides: Sequence[int]) -> Sums:
        """Multiplies a tile of `left` by these panels."""
        code, panels, lanes = self.code, self.panels, self.panels.lanes
        sums = code.scratch(self.tiles.heights[-1] * panels.width)
        for panel in code.loop(panels.count):

            def read(step: Expr, vector: int, panel: Expr = panel) -> Expr:
                return self.packed.load(self._at(panel, step, vector), lanes)

            for height in self.tiles.heights:
                with code.when(self.tiles.height(tile) == height):
                    rows = [start + row * strides[0] for row in range(height)]
                    depth = ((self.depth, strides[1]),)
                    multiply(code, panels, left, rows, depth, read, sums)
            for row in code.loop(self.tiles.height(tile)):
                for vector in range(panels.vectors):
                    total = sums.load(row * panels.width + vector * lanes, lanes)
                    yield row, panels.column(panel, vector), total

    def _at(self, panel: Expr, step: Expr, vector: Expr) -> Expr:
        return (panel * self.depth + step) * self.panels.width + vector * self.panels.lanes


class ByteHead(Head):
    """Each column is centred and gets its own scale, and each row of the left factor a scale.

    Centring matters for the values: a thin, wide attention rounds to zero, and then counts as its
    share of the values' mean.
    """

    def __init__(
        self,
        code: Code,
        source: Buffer,
        layout: Layout,
        pair: Expr,
        vectors: int,
        tiles: Tiles,
        *,
        left_is_signed: bool,
    ) -> None:
        super().__init__(code, source, layout, pair, vectors, tiles)
        self.zero, self.words = BLOCK_ZERO * left_is_signed, ceil_div(self.depth, WORD)
        panels = self.panels
        self.quantized = code.scratch(panels.count * (self.words + 3) * panels.width)
        """For each panel: its words, then the sums to start from, the scales and the centres."""
        for index in code.loop(panels.count * panels.vectors):
            self._quantize_columns(*map(code.let, unravel(index, (panels.count, panels.vectors))))

    def _quantize_columns(self, panel: Expr, vector: Expr) -> None:
        code, lanes = self.code, self.panels.lanes

        def read(step: Expr) -> Expr:
            return self.packed.load(self._at(panel, step, vector), lanes)

        low, high, total = (code.register(one) for one in (read(0), read(0), splat(0.0, lanes)))
        for step in code.loop(self.depth):
            for register, combine in (low, tirx.min), (high, tirx.max), (total, add):
                register.set(combine(register.value, read(step)))
        centre = code.let(total.value * (1 / self.depth))
        largest = code.let(tirx.max(high.value - centre, centre - low.value) + TINY)
        inverse = code.let(127.0 / largest)
        total.set(splat(0.0, lanes))

        def store(word: Expr, count: int) -> None:
            steps = (read(word * WORD + byte) for byte in range(count))
            rounded = [code.let((one - centre) * inverse + ROUND_TO_INTEGER) for one in steps]
            whole = [bits_as(one, "int32") - _ZERO_BITS for one in rounded]
            total.set(total.value + cast(reduce(add, whole), "float32"))
            joined = reduce(or_, ((one & 255) << 8 * byte for byte, one in enumerate(whole)))
            self.quantized.store(self._word(panel, word, vector), bits_as(joined, "float32"))

        for word in code.loop(self.depth // WORD):
            store(word, WORD)
        if self.depth % WORD:
            store(self.words - 1, self.depth % WORD)
        start = bits_as(cast(total.value, "int32") * -self.zero, "float32")
        for word, value in enumerate([start, largest * (1 / 127), centre], self.words):
            self.quantized.store(self._word(panel, word, vector), value)

    def times(self, tile: Expr, left: Buffer, start: Expr, strides: Sequence[int]) -> Sums:
        code, panels, lanes = self.code, self.panels, self.panels.lanes
        rows, scales, totals = self._quantize_rows(tile, left, start, strides)
        sums = code.scratch(self.tiles.heights[-1] * panels.width)
        for panel in code.loop(panels.count):

            def read(word: Expr, vector: int, panel: Expr = panel) -> Expr:
                return self.quantized.load(self._word(panel, word, vector), lanes)

            for height in self.tiles.heights:
                with code.when(self.tiles.height(tile) == height), code.apart("tile"):
                    cells = {
                        (row, vector): code.register(bits_as(read(self.words, vector), "int32"))
                        for row in range(height)
                        for vector in range(panels.vectors)
                    }
                    starts = [row * self.words * WORD for row in range(height)]
                    accumulate(code, Vnni(), cells, rows, starts, ((self.words, WORD),), read, None)
                    for (row, vector), cell in cells.items():
                        sums.store(row * panels.width + vector * lanes, cast(cell.value, "float32"))
            for row in code.loop(self.tiles.height(tile)):
                for vector in range(panels.vectors):
                    scale, centre = (read(self.words + word, vector) for word in (1, 2))
                    total = sums.load(row * panels.width + vector * lanes, lanes)
                    total = total * scale * scales.load(row) + centre * totals.load(row)
                    yield row, panels.column(panel, vector), total

    def _quantize_rows(
        self, tile: Expr, left: Buffer, start: Expr, strides: Sequence[int]
    ) -> tuple[Buffer, Buffer, Buffer]:
        """The rows' bytes, scales and sums. An unsigned row is a softmax's, which peaks at 1."""
        code, tallest, pitch = self.code, self.tiles.heights[-1], self.words * WORD
        rows = code.scratch(tallest * pitch, "uint8")
        scales, totals = code.scratch(tallest), code.scratch(tallest)
        for row in code.loop(self.tiles.height(tile)):

            def read(column: Expr, lanes: int, row: Expr = row) -> Expr:
                return left.load(start + row * strides[0] + column * strides[1], lanes, strides[1])

            over_row, scale = partial(fold, code, self.depth), splat(1 / 255, 1)
            if self.zero:
                scale = over_row(lambda *at: tirx.abs(read(*at)), tirx.max, TINY) * (1 / 127)
            scales.store(row, scale)
            totals.store(row, over_row(read, add, 0.0))
            inverse = code.let(1.0 / scale)
            for column, lanes in spans(code, self.depth):
                rounded = read(column, lanes) * inverse + (ROUND_TO_INTEGER + self.zero)
                rows.store(row * pitch + column, low_bytes(rounded))
        return rows, scales, totals

    def _word(self, panel: Expr, word: Expr, vector: Expr) -> Expr:
        return (panel * (self.words + 3) + word) * self.panels.width + vector * self.panels.lanes
