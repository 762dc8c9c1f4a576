"""Matrix products: dense layers, batched products, and the direct form of a convolution."""

from collections.abc import Sequence
from dataclasses import dataclass

from infersweep_tvm.kernels.base import WORTH_THREADS, Kernel, Output, Schedule, Weights, grid
from infersweep_tvm.kernels.code import Buffer, Code, ceil_div, offset_in, unravel
from infersweep_tvm.kernels.formula import Operand
from infersweep_tvm.kernels.layout import Axes, extent_of
from infersweep_tvm.kernels.tiles import CACHE_LINE, Panels, Stream, Tiles, multiply, ranked_tiles
from infersweep_tvm.library import Expr
from infersweep_tvm.target import Processor

# Sizes in floats. With the weights being prefetched, both fit a 512 KB cache.
_WEIGHTS_AT_ONCE, _ROWS_AT_ONCE = 32_768, 49_152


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

    @property
    def columns(self) -> int:
        return self.width * (extent_of(self.batch) if self.grouped else 1)

    def default(self, processor: Processor) -> Schedule:
        rows, depth, threads = extent_of(self.rows), extent_of(self.depth), processor.threads
        work = extent_of(self.batch) * rows * depth * self.width // processor.lanes
        # Threads split the larger operand, because each must read all of the other.
        by_rows = rows >= 4 * threads and rows >= self.width
        height, vectors = ranked_tiles(rows, self.width, processor, 1 if by_rows else threads)[0]
        panel = depth * vectors * processor.lanes
        blocks = threads * ceil_div(rows * depth, _ROWS_AT_ONCE * threads) if by_rows else 1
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
            for height, vectors in ranked_tiles(rows, self.width, processor)[:12]
            for by_rows, blocks in splits
            if blocks <= ceil_div(rows, height)
            for rest in grid(
                chunks=self._chunk_counts(),
                prefetch=[0, int(self.right is None)],
                threaded=[default["threaded"], 1],
            )
        ]

    def pack(self, weights: Weights, schedule: Schedule, processor: Processor) -> Weights:
        """Packs weights of shape [group, depth, column]."""
        return Panels.of(self.width, schedule["vectors"], processor).pack(weights)

    def write(self, code: Code, schedule: Schedule, inputs: Sequence[Buffer], out: Output) -> None:
        left, right = inputs[0], inputs[-1]
        rows, blocks, chunks = extent_of(self.rows), schedule["blocks"], schedule["chunks"]
        panels = Panels.of(self.width, schedule["vectors"], code.processor)
        per_block = min(ceil_div(rows, schedule["height"] * blocks), rows // blocks)
        tiles = Tiles(self.rows, per_block * blocks)
        (outer, outer_stride), *inner = self.depth or ((1, 0),)
        depth = ((outer // chunks, outer_stride), *inner)
        steps, lanes, width = extent_of(depth), panels.lanes, panels.width
        tile_size = tiles.heights[-1] * width

        def write_piece(batch: Expr, block: Expr, panel: Expr) -> None:
            sums = code.scratch(tile_size * (per_block if chunks > 1 else 1))
            group = batch if self.grouped else 0
            for chunk in code.loop(chunks):
                start = code.let(((group * panels.count + panel) * chunks + chunk) * steps * width)
                base = (
                    self.offset + offset_in(self.batch, batch) + chunk * depth[0][0] * outer_stride
                )

                def read_right(
                    step: Expr, vector: int, chunk: Expr = chunk, start: Expr = start
                ) -> Expr:
                    k = chunk * steps + step
                    if self.right:
                        at = self.right.offset + offset_in(self.right.rows[:-1], batch)
                        at += k * self.right.rows[-1][1] + panels.column(panel, vector)
                        return right.load(at, lanes)
                    weights = right.load(start + step * width + vector * lanes, lanes)
                    if self.gate:
                        at = self.gate.offset + offset_in(self.gate.rows, batch)
                        return weights * inputs[1].load(at + k * self.gate.column_stride)
                    return weights

                for tile in code.loop(per_block):
                    slot = tile * tile_size if chunks > 1 else 0
                    stream = Stream(right, start, tile, per_block) if schedule["prefetch"] else None
                    number = code.let(block * per_block + tile)
                    first = code.let(
                        (0 if self.grouped else batch * rows) + tiles.first_row(number)
                    )
                    columns = [
                        group * self.width + panels.column(panel, v) for v in range(panels.vectors)
                    ]
                    with code.when(chunk == chunks - 1):
                        for row in code.loop(tiles.height(number)):
                            for column in columns[:: CACHE_LINE // lanes]:
                                out.prefetch(first + row, column)
                    for offsets in tiles.cases(code, number):
                        starts = [base + offset for offset in offsets]
                        multiply(
                            code,
                            panels,
                            left,
                            starts,
                            depth,
                            read_right,
                            sums,
                            slot,
                            stream,
                            chunk > 0,
                        )
                    # The epilogue is a loop of its own: unrolled, it would take long to compile.
                    with code.when(chunk == chunks - 1):
                        for row in code.loop(tiles.height(number)):
                            for vector, column in enumerate(columns):
                                total = sums.load(slot + row * width + vector * lanes, lanes)
                                out.store(first + row, column, total)

        extents = (blocks, panels.count) if schedule["by_rows"] else (panels.count, blocks)
        pieces = extent_of(self.batch) * blocks * panels.count
        for piece in code.loop(pieces, parallel=bool(schedule["threaded"])):
            batch, *place = map(code.let, unravel(piece, (extent_of(self.batch), *extents)))
            write_piece(batch, *(place if schedule["by_rows"] else place[::-1]))

    def _chunk_counts(self) -> list[int]:
        outer, depth = self.depth[0][0] if self.depth else 1, extent_of(self.depth)
        counts = (2, 3, 4, 6, 8, 12, 16, 24, 32)
        return [1, *(count for count in counts if outer % count == 0 and depth // count >= 128)]
