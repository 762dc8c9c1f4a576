"""3x3 convolution by Winograd's F(m, 3): (m + 2)^2 products for m^2 outputs, not 9 m^2."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval
from numpy.typing import NDArray

from infersweep.serving.tensors import Shape
from infersweep_tvm.kernels.base import Kernel, Output, Schedule, Weights, grid
from infersweep_tvm.kernels.code import (
    Buffer,
    Code,
    at_most,
    ceil_div,
    splat,
    unravel,
    vector_start,
    within,
)
from infersweep_tvm.kernels.layout import Layout
from infersweep_tvm.kernels.tiles import CACHE_LINE, Panels, Stream, Tiles, multiply, ranked_tiles
from infersweep_tvm.library import Expr, tirx
from infersweep_tvm.target import Processor

Matrix = NDArray[np.float64]
_POINTS = (0, 1, -1, 2, -2)
_SIZES = (2, 3, 4)  # larger ones lose too many digits in fp32
_PATCHES_AT_ONCE = 65_536  # floats of transformed input that one parallel task aims to hold
_FMAS_PER_WEIGHT = 1.4  # loading a weight from memory takes about this many vector FMAs


@dataclass(frozen=True)
class Winograd(Kernel):
    """Each parallel task takes a block of patches through all three stages, in its core's cache.

    Its schedule:
      winograd         m, the side of a patch of outputs
      height, vectors  the register tile
      blocks, parts    how many blocks of patches, and how many parts of the filters
    """

    source: Layout
    padding: Shape
    positions: Shape
    filters: int

    @property
    def columns(self) -> int:
        return self.filters

    def default(self, processor: Processor) -> Schedule:
        """Returns an empty schedule where direct convolution is likely faster."""
        channels, threads = self.source.shape[1], processor.threads
        # Costs count multiplications per channel and filter. Transforms cost about 12 per value.
        overhead = 1 + 12 / channels + 12 / self.filters
        fetch = _FMAS_PER_WEIGHT * processor.lanes

        def cost(m: int, overhead: float) -> float:
            return max(self._patches(m) * overhead, fetch) + 0.3 * fetch

        m = min(_SIZES, key=lambda m: (m + 2) ** 2 * cost(m, overhead))
        patches = self._patches(m)
        if (m + 2) ** 2 * cost(m, overhead) > 8.5 * cost(1, 1):
            return {}
        by_filters = patches < self.filters // 2
        parts = threads if by_filters else 1
        blocks = ceil_div(patches * (m + 2) ** 2 * channels, _PATCHES_AT_ONCE * threads) * threads
        blocks = max(1, patches // 48) if by_filters else min(blocks, patches)
        height, vectors = ranked_tiles(ceil_div(patches, blocks), self.filters, processor, parts)[0]
        return {
            "winograd": m,
            "height": height,
            "vectors": vectors,
            "blocks": blocks,
            "parts": parts,
        }

    def space(self, processor: Processor) -> list[Schedule]:
        threads = processor.threads
        counts = [1, *(threads * n for n in (1, 2, 3, 4, 5, 7, 10, 14, 20, 32, 64, 128))]
        return [
            {**split, "height": height, "vectors": vectors}
            for split in grid(winograd=_SIZES, blocks=counts, parts=[1, threads])
            if 4 <= (block := ceil_div(self._patches(split["winograd"]), split["blocks"])) <= 128
            and split["blocks"] * split["parts"] >= threads
            for height, vectors in ranked_tiles(block, self.filters, processor, split["parts"])[:6]
        ]

    def pack(self, weights: Weights, schedule: Schedule, processor: Processor) -> Weights:
        _, to_points, _ = _transforms(schedule["winograd"])
        taps = weights.transpose(2, 3, 1, 0).reshape(9, -1)
        points = (np.kron(to_points, to_points) @ taps).astype(np.float32)
        panels = Panels.of(self.filters, schedule["vectors"], processor)
        return panels.pack(points.reshape(1, -1, self.source.shape[1], self.filters))

    def write(self, code: Code, schedule: Schedule, inputs: Sequence[Buffer], out: Output) -> None:
        source, weights = inputs
        m, channels, parts = schedule["winograd"], self.source.shape[1], schedule["parts"]
        points, patches = (m + 2) ** 2, self._patches(m)
        block = ceil_div(patches, schedule["blocks"])
        panels = Panels.of(self.filters, schedule["vectors"], code.processor)
        lanes, width, per_part = panels.lanes, panels.width, ceil_div(panels.count, parts)
        tiles = Tiles(((block, channels),), ceil_div(block, schedule["height"]))
        # One cache line of padding keeps a patch's points out of the same cache set.
        in_stride, out_stride = block * channels + CACHE_LINE, block * width + CACHE_LINE
        blocks = ceil_div(patches, block)
        for piece in code.loop(parts * blocks, parallel=True):
            part, number = unravel(piece, (parts, blocks))
            first = code.let(at_most(number * block, patches - block))
            transformed, sums = code.scratch(points * in_stride), code.scratch(points * out_stride)
            for patch in code.loop(block):
                self._transform_input(
                    code, m, source, first + patch, transformed, patch * channels, in_stride
                )
            for panel in code.loop(at_most(panels.count - part * per_part, per_part)):
                panel = code.let(part * per_part + panel)
                for point in code.loop(points):
                    start = code.let((panel * points + point) * channels * width)

                    def read(step: Expr, vector: int, start: Expr = start) -> Expr:
                        return weights.load(start + step * width + vector * lanes, lanes)

                    for tile in code.loop(tiles.count):
                        stream = Stream(weights, start, tile, tiles.count)
                        at = code.let(point * out_stride + tiles.first_row(tile) * width)
                        for offsets in tiles.cases(code, tile):
                            rows = [point * in_stride + offset for offset in offsets]
                            depth = ((channels, 1),)
                            multiply(code, panels, transformed, rows, depth, read, sums, at, stream)
                for patch in code.loop(block):
                    for vector in code.loop(panels.vectors):
                        at = patch * width + vector * lanes
                        values = [
                            sums.load(at + point * out_stride, lanes) for point in range(points)
                        ]
                        column = panels.column(panel, vector)
                        self._transform_output(code, m, values, first + patch, column, lanes, out)

    def _transform_input(
        self, code: Code, m: int, source: Buffer, patch: Expr, into: Buffer, at: Expr, stride: int
    ) -> None:
        _, channels, height, width = self.source.shape
        image_stride, _, row_stride, column_stride = self.source.strides
        side, lanes, matrix = m + 2, code.processor.lanes_for(channels), _transforms(m)[0]
        image, top, left = self._corner(code, m, patch)
        top, left = top - self.padding[0], left - self.padding[1]
        halfway = code.scratch(side * side * lanes)
        for vector in code.loop(ceil_div(channels, lanes)):
            channel = code.let(vector_start(vector, lanes, channels))
            for y in code.loop(side):
                start = self.source.offset + image * image_stride + (top + y) * row_stride + channel
                line = [
                    tirx.if_then_else(
                        within((top + y, height), (left + x, width)),
                        source.load(start + (left + x) * column_stride, lanes),
                        splat(0.0, lanes),
                    )
                    for x in range(side)
                ]
                for x, value in enumerate(_apply(code, matrix, line)):
                    halfway.store((x * side + y) * lanes, value)
            for x in code.loop(side):
                line = [halfway.load((x * side + y) * lanes, lanes) for y in range(side)]
                for y, value in enumerate(_apply(code, matrix, line)):
                    into.store((y * side + x) * stride + at + channel, value)

    def _transform_output(
        self,
        code: Code,
        m: int,
        values: list[Expr],
        patch: Expr,
        column: Expr,
        lanes: int,
        out: Output,
    ) -> None:
        side, matrix, (height, width) = m + 2, _transforms(m)[2], self.positions
        image, top, left = self._corner(code, m, patch)
        halfway = code.scratch(m * side * lanes)
        for x in range(side):
            for y, value in enumerate(_apply(code, matrix, values[x::side])):
                halfway.store((y * side + x) * lanes, value)
        for y in code.loop(at_most(height - top, m) if height % m else m):
            line = [halfway.load((y * side + x) * lanes, lanes) for x in range(side)]
            for x, value in enumerate(_apply(code, matrix, line)):
                with code.when(x < (width % m or m) or left + x < width):
                    out.store((image * height + top + y) * width + left + x, column, value)

    def _corner(self, code: Code, m: int, patch: Expr) -> tuple[Expr, Expr, Expr]:
        counts = (self.source.shape[0], *(ceil_div(size, m) for size in self.positions))
        image, y, x = map(code.let, unravel(patch, counts))
        return image, y * m, x * m

    def _patches(self, m: int) -> int:
        return (
            self.source.shape[0] * ceil_div(self.positions[0], m) * ceil_div(self.positions[1], m)
        )


@cache
def _transforms(m: int) -> tuple[Matrix, Matrix, Matrix]:
    """The input, weight and output transforms, by Toom-Cook at m + 1 points and infinity."""
    points = np.array(_POINTS[: m + 1], float)
    others = [polyfromroots(np.delete(points, index)) for index in range(m + 1)]
    inputs = np.array([*(np.append(product, 0) for product in others), polyfromroots(points)])
    scales = np.array([polyval(*pair) for pair in zip(points, others, strict=True)])
    weights = np.vstack([np.vander(points, 3, increasing=True) / scales[:, None], np.eye(3)[-1]])
    outputs = np.vstack([np.vander(points, m, increasing=True), np.eye(m)[-1]]).T
    return inputs, weights, outputs


def _apply(code: Code, matrix: Matrix, vectors: list[Expr]) -> list[Expr]:
    """Multiplies the vectors by a small, sparse matrix that is known at compile time."""
    vectors, results = [code.let(vector) for vector in vectors], []
    for row in matrix:
        terms = [(float(factor), v) for factor, v in zip(row, vectors, strict=True) if factor]
        (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
        total = total if factor == 1 else total * factor
        for factor, vector in rest:
            total = total + vector if factor == 1 else vector * factor + total
        results.append(code.let(total))
    return results
