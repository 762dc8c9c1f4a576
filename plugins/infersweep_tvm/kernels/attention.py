"""Attention in one kernel: the scores of a few queries never leave the first-level cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from infersweep_tvm.kernels.base import Kernel, Output, Schedule, grid
from infersweep_tvm.kernels.code import Buffer, Code, ceil_div, lanes_of, offset_in, unravel
from infersweep_tvm.kernels.formula import Formula
from infersweep_tvm.kernels.layout import Layout
from infersweep_tvm.kernels.reductions import exponentiate
from infersweep_tvm.kernels.tiles import Panels, Tiles, multiply, ranked_tiles
from infersweep_tvm.library import Expr
from infersweep_tvm.target import Processor


@dataclass(frozen=True)
class Attention(Kernel):
    """softmax(scores(queries @ keys)) @ values, on [batch, head, ., .] in any layout.

    It writes [batch, query, head, .], so that joining the heads is free. Its schedule:
      height, vectors  the register tile of both products
      blocks           how many parallel tasks each head is split into
    """

    queries: Layout
    keys: Layout
    values: Layout
    scores: Formula
    """Scaling, masks and biases. Its operands follow the three inputs."""

    @property
    def columns(self) -> int:
        return self.values.shape[3]

    @property
    def block_sizes(self) -> Sequence[int]:
        return [self.columns]

    def default(self, processor: Processor) -> Schedule:
        batch, heads, length, _ = self.queries.shape
        height, vectors = ranked_tiles(length, self.columns, processor)[0]
        uneven = batch * heads % processor.threads and batch * heads < 4 * processor.threads
        blocks = min(processor.threads, ceil_div(length, height)) if uneven else 1
        return {"height": height, "vectors": vectors, "blocks": blocks}

    def space(self, processor: Processor) -> list[Schedule]:
        length = self.queries.shape[2]
        return [
            {"height": height, "vectors": vectors, **rest}
            for height, vectors in ranked_tiles(length, self.columns, processor)[:8]
            for rest in grid(blocks=[1, min(processor.threads, ceil_div(length, height))])
        ]

    def write(self, code: Code, schedule: Schedule, inputs: Sequence[Buffer], out: Output) -> None:
        queries, keys, values, *operands = inputs
        batch, heads, length, _ = self.queries.shape
        span, blocks, lanes = self.keys.shape[3], schedule["blocks"], code.processor.lanes
        per_block = min(ceil_div(length, schedule["height"] * blocks), length // blocks)
        tiles = Tiles(self.queries.axes([2]), per_block * blocks)
        tallest, pitch = tiles.heights[-1], ceil_div(span, lanes) * lanes
        for piece in code.loop(batch * heads * blocks, parallel=True):
            pair, block = map(code.let, unravel(piece, (batch * heads, blocks)))
            image, head = unravel(pair, (batch, heads))
            by_keys = _Packed(code, keys, self.keys, pair, schedule["vectors"], tiles)
            by_values = _Packed(code, values, self.values, pair, schedule["vectors"], tiles)
            scores, scales = code.scratch(tallest * pitch), code.scratch(tallest)
            start = code.let(self.queries.offset + offset_in(self.queries.axes([0, 1]), pair))
            for tile in code.loop(per_block):
                tile = code.let(block * per_block + tile)
                first = code.let(tiles.first_row(tile))
                query = start + first * self.queries.strides[2]
                for row, column, total in by_keys.times(
                    tile, queries, query, self.queries.strides[2:]
                ):
                    line = code.let(pair * length + first + row)
                    score = self.scores.evaluate(
                        code, operands, line, column, lanes_of(total), total
                    )
                    scores.store(row * pitch + column, score)
                for row in code.loop(tiles.height(tile)):

                    def read(
                        column: Expr, lanes: int, scores: Buffer = scores, row: Expr = row
                    ) -> Expr:
                        return scores.load(row * pitch + column, lanes)

                    scales.store(row, exponentiate(code, span, read, scores, row * pitch))
                top = code.let((image * length + first) * heads + head)
                with out.patch(top, 0, self.columns, tiles.height(tile), tallest, heads) as patch:
                    for row, column, total in by_values.times(tile, scores, 0, (pitch, 1)):
                        patch.store(row, column, total * scales.load(row))


class _Packed:
    """One head's keys or values, copied into panels."""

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

    def times(
        self, tile: Expr, left: Buffer, start: Expr, strides: Sequence[int]
    ) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Multiplies a tile of `left` by these panels.

        Yields (tile row, column, vector of sums).
        """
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
