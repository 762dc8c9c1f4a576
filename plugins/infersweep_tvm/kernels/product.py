"""Matrix products: dense layers, batched products, and the direct form of a convolution."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from infersweep_tvm.kernels.base import (
    WORTH_THREADS,
    Kernel,
    Output,
    Patch,
    Schedule,
    Weights,
    grid,
)
from infersweep_tvm.kernels.code import Buffer, Code, ceil_div, offset_in, unravel
from infersweep_tvm.kernels.formula import Operand
from infersweep_tvm.kernels.integers import Integers
from infersweep_tvm.kernels.layout import Axes, extent_of
from infersweep_tvm.kernels.steps import FLOAT, WORD, Portable, integer_step
from infersweep_tvm.kernels.tiles import CACHE_LINE, Panels, Stream, Tiles, multiply, ranked_tiles
from infersweep_tvm.library import Expr
from infersweep_tvm.target import Processor

# Sizes in floats. With the weights being prefetched, both fit a 512 KB cache.
_WEIGHTS_AT_ONCE, _ROWS_AT_ONCE = 32_768, 49_152
_BLOCK_SIZES = (256, 128, 64, 32)


@dataclass(frozen=True)
class Product(Kernel):
    """out[batch, row, column] = sum over depth of left[batch, row, depth] * right[depth, column].

    Its schedule:
      height, vectors  the register tile
      blocks           how many blocks of rows; a block and a panel make one parallel task
      by_rows          whether threads split the rows, or else the panels
      chunks           how many passes over the depth, so that a pass's weights stay in cache
      prefetch         whether to prefetch the next weights
      threaded         whether the tasks run in parallel
    """

    rows: Axes
    depth: Axes
    width: int
    offset: int = 0
    batch: Axes = ()
    grouped: bool = False
    """Whether the batch is a convolution's groups, each with separate weights and columns."""
    right: Operand | None = None
    """The layout of a computed right operand, with batch and depth as rows. None for weights."""
    gate: Operand | None = None
    """A factor for each batch (its row) and depth (its column), as in squeeze-and-excite."""
    integers: Integers | None = field(default=None, repr=False)
    span: int = field(default=0, repr=False)
    """How many columns a task must finish together, to quantize them. 0 if it need not."""

    @property
    def columns(self) -> int:
        return self.width * (extent_of(self.batch) if self.grouped else 1)

    @property
    def is_dynamic(self) -> bool:
        return bool(self.integers and self.integers.blocks)

    @property
    def block_sizes(self) -> Sequence[int]:
        return [size for size in _BLOCK_SIZES if self.integers and self.width % size == 0]

    def default(self, processor: Processor) -> Schedule:
        rows, depth, threads = extent_of(self.rows), extent_of(self.depth), processor.threads
        depth = ceil_div(depth, WORD) if self.integers else depth
        work = extent_of(self.batch) * rows * depth * self.width // processor.lanes
        # Threads split the larger operand, because each must read all of the other.
        by_rows = rows >= 4 * threads and rows >= self.width
        height, vectors = self._tiles(processor, 1 if by_rows else threads)[0]
        panel = depth * vectors * processor.lanes
        blocks = threads * ceil_div(rows * depth, _ROWS_AT_ONCE * threads) if by_rows else 1
        if self.span and not by_rows:  # few spans must still divide evenly among the threads
            blocks = threads // math.gcd(self.width // self.span, threads)
        chunks = min(self._chunk_counts(), key=lambda n: abs(panel / n - _WEIGHTS_AT_ONCE))
        return {
            "height": height,
            "vectors": vectors,
            "blocks": min(blocks, ceil_div(rows, height)),
            "by_rows": by_rows,
            "chunks": chunks,
            "prefetch": self.right is None and depth * self.width > _WEIGHTS_AT_ONCE,
            "threaded": work >= WORTH_THREADS,
        }

    def space(self, processor: Processor) -> list[Schedule]:
        rows, threads, default = extent_of(self.rows), processor.threads, self.default(processor)
        splits = [(0, 1), (0, threads), *((1, threads * 2**power) for power in range(7))]
        return [
            {"height": height, "vectors": vectors, "blocks": blocks, "by_rows": by_rows, **rest}
            for height, vectors in self._tiles(processor)[:12]
            for by_rows, blocks in splits
            if blocks <= ceil_div(rows, height)
            for rest in grid(
                chunks=self._chunk_counts(),
                prefetch=[0, int(self.right is None)],
                threaded=[default["threaded"], 1],
            )
        ]

    def pack(self, weights: Any, schedule: Schedule, processor: Processor) -> Weights:
        """Packs weights of shape [group, depth, column]."""
        if self.integers:
            weights = self.integers.pack(weights, self.depth, self._step(processor))
        return Panels.of(self.width, schedule["vectors"], processor).pack(weights)

    def write(self, code: Code, schedule: Schedule, inputs: Sequence[Buffer], out: Output) -> None:
        tasks = _Tasks(self, code, schedule, inputs, out)
        blocks, spans = schedule["blocks"], tasks.panels.count // tasks.per_span
        extents = (blocks, spans) if schedule["by_rows"] else (spans, blocks)
        count = extent_of(self.batch) * blocks * spans
        for task in code.loop(count, parallel=bool(schedule["threaded"])):
            batch, *place = map(code.let, unravel(task, (extent_of(self.batch), *extents)))
            tasks.write(batch, *(place if schedule["by_rows"] else place[::-1]))

    def _step(self, processor: Processor) -> Portable:
        assert self.integers
        return integer_step(processor, self.width, self.integers.safe_words)

    def _tiles(self, processor: Processor, parts: int = 1) -> list[tuple[int, int]]:
        step = self._step(processor) if self.integers else FLOAT
        tiles = ranked_tiles(extent_of(self.rows), self.width, processor, parts, step)
        return [tile for tile in tiles if self.span % (tile[1] * processor.lanes) == 0]

    def _chunk_counts(self) -> list[int]:
        outer, depth = self.depth[0][0] if self.depth else 1, extent_of(self.depth)
        counts = () if self.integers else (2, 3, 4, 6, 8, 12, 16, 24, 32)
        return [1, *(count for count in counts if outer % count == 0 and depth // count >= 128)]


class _Tasks:
    """Writes a product's parallel task: a block of rows times a span of panels, usually one."""

    def __init__(
        self,
        product: Product,
        code: Code,
        schedule: Schedule,
        inputs: Sequence[Buffer],
        out: Output,
    ) -> None:
        self.product, self.code, self.inputs, self.out = product, code, inputs, out
        rows, blocks = extent_of(product.rows), schedule["blocks"]
        self.chunks, self.prefetches = schedule["chunks"], schedule["prefetch"]
        self.panels = Panels.of(product.width, schedule["vectors"], code.processor)
        self.per_span = product.span // self.panels.width or 1
        self.per_block = min(ceil_div(rows, schedule["height"] * blocks), rows // blocks)
        self.tiles = Tiles(product.rows, self.per_block * blocks)
        (outer, stride), *inner = product.depth or ((1, 0),)
        self.depth = ((outer // self.chunks, stride), *inner)
        self.chunk_size = self.panels.width * extent_of(self.depth)
        if product.integers:
            self.step = product._step(code.processor)
            self.chunk_size = self.panels.width * product.integers.panel_rows(self.depth, self.step)

    def write(self, batch: Expr, block: Expr, span: Expr) -> None:
        product, code, tiles, panels = self.product, self.code, self.tiles, self.panels
        tile_size, group = tiles.heights[-1] * panels.width, batch if product.grouped else 0
        sums = code.scratch(tile_size * (self.per_block if self.chunks > 1 else 1))
        for chunk in code.loop(self.chunks):
            for tile in code.loop(self.per_block):
                number = code.let(block * self.per_block + tile)
                first = 0 if product.grouped else batch * extent_of(product.rows)
                first, height = code.let(first + tiles.first_row(number)), tiles.height(number)
                place = first, span * product.span, product.span
                with self.out.patch(*place, height, tiles.heights[-1]) as patch:
                    for panel in code.loop(self.per_span):
                        panel = code.let(span * self.per_span + panel)
                        start = (
                            (group * panels.count + panel) * self.chunks + chunk
                        ) * self.chunk_size
                        columns = [
                            group * product.width + panels.column(panel, v)
                            for v in range(panels.vectors)
                        ]
                        slot = tile * tile_size if self.chunks > 1 else 0
                        where = _Tile(
                            batch, chunk, panel, tile, number, code.let(start), sums, slot
                        )
                        self._write_tile(where, patch, columns)

    def _write_tile(self, tile: "_Tile", patch: Patch, columns: Sequence[Expr]) -> None:
        code, lanes, width = self.code, self.panels.lanes, self.panels.width
        height, is_last = self.tiles.height(tile.number), tile.chunk == self.chunks - 1
        with code.when(is_last):
            for row in code.loop(height):
                for column in columns[:: CACHE_LINE // lanes]:
                    self.out.prefetch(patch.row_of(row), column)
        for offsets in self.tiles.cases(code, tile.number):
            self._multiply(tile, offsets)
        # The epilogue is a loop of its own: unrolled, it would take long to compile.
        with code.when(is_last):
            for row in code.loop(height):
                for vector, column in enumerate(columns):
                    total = tile.sums.load(tile.slot + row * width + vector * lanes, lanes)
                    if self.product.integers:
                        scales = tile.start + self.chunk_size - width + vector * lanes
                        total *= self.inputs[-1].load(scales, lanes)
                    patch.store(row, column, total)

    def _multiply(self, tile: "_Tile", offsets: Sequence[Expr]) -> None:
        product, (extent, stride), weights = self.product, self.depth[0], self.inputs[-1]
        base = product.offset + offset_in(product.batch, tile.batch) + tile.chunk * extent * stride
        rows, ahead = [base + offset for offset in offsets], self.per_span * self.chunk_size
        stream = Stream(weights, tile.start, tile.in_block, self.per_block, ahead)
        fetched = stream if self.prefetches else None
        if integers := product.integers:
            arguments = self.inputs, rows, self.depth, tile.start, tile.sums, fetched
            integers.multiply(self.code, self.step, self.panels, *arguments)
            return
        operands = self.inputs[0], rows, self.depth, partial(self._read_right, tile)
        multiply(self.code, self.panels, *operands, tile.sums, tile.slot, fetched, tile.chunk > 0)

    def _read_right(self, tile: "_Tile", step: Expr, vector: int) -> Expr:
        right, gate, lanes = self.product.right, self.product.gate, self.panels.lanes
        k = tile.chunk * extent_of(self.depth) + step
        if right:
            at = right.offset + offset_in(right.rows[:-1], tile.batch) + k * right.rows[-1][1]
            return self.inputs[-1].load(at + self.panels.column(tile.panel, vector), lanes)
        weights = self.inputs[-1].load(
            tile.start + step * self.panels.width + vector * lanes, lanes
        )
        if gate:
            at = gate.offset + offset_in(gate.rows, tile.batch) + k * gate.column_stride
            return weights * self.inputs[1].load(at)
        return weights


class _Tile(NamedTuple):
    batch: Expr
    chunk: Expr
    panel: Expr
    in_block: Expr
    number: Expr
    """Its number among all the tiles of rows."""
    start: Expr
    """Where its packed weights begin."""
    sums: Buffer
    slot: Expr
