"""Attention in one kernel: the scores of a few queries never leave the first-level cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from infersweep_tvm.kernels.base import Kernel, Output, Schedule, grid
from infersweep_tvm.kernels.code import Buffer, Code, ceil_div, lanes_of, offset_in, unravel
from infersweep_tvm.kernels.formula import Formula
from infersweep_tvm.kernels.heads import ByteHead, Head
from infersweep_tvm.kernels.integers import MOST_DEPTH
from infersweep_tvm.kernels.layout import Layout
from infersweep_tvm.kernels.reductions import exponentiate
from infersweep_tvm.kernels.tiles import Tiles, ranked_tiles
from infersweep_tvm.library import Expr
from infersweep_tvm.target import Processor

_SHORTEST_IN_BYTES = 32
"""Quantizing has a cost for each row and column, which a short product cannot repay."""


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
    integers: bool = field(default=False, repr=False)
    """Whether the products may round their factors to 8 bits."""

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

    def _in_bytes(self, processor: Processor) -> bool:
        """Without VNNI, full-range bytes multiply more slowly than floats."""
        sizes = self.columns, *self.keys.shape[2:]
        fits = min(sizes) >= _SHORTEST_IN_BYTES and max(sizes) <= MOST_DEPTH
        return self.integers and processor.dot == "vnni" and fits

    def write(self, code: Code, schedule: Schedule, inputs: Sequence[Buffer], out: Output) -> None:
        queries, keys, values, *operands = inputs
        batch, heads, length, _ = self.queries.shape
        span, blocks, lanes = self.keys.shape[3], schedule["blocks"], code.processor.lanes
        per_block = min(ceil_div(length, schedule["height"] * blocks), length // blocks)
        tiles = Tiles(self.queries.axes([2]), per_block * blocks)
        tallest, pitch = tiles.heights[-1], ceil_div(span, lanes) * lanes
        for_keys, for_values = (
            partial(ByteHead, left_is_signed=signed) if self._in_bytes(code.processor) else Head
            for signed in (True, False)
        )
        for piece in code.loop(batch * heads * blocks, parallel=True):
            pair, block = map(code.let, unravel(piece, (batch * heads, blocks)))
            image, head = unravel(pair, (batch, heads))
            by_keys = for_keys(code, keys, self.keys, pair, schedule["vectors"], tiles)
            by_values = for_values(code, values, self.values, pair, schedule["vectors"], tiles)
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
