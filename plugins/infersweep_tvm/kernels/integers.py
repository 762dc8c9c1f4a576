"""What a product does differently in int8: how its weights are packed, and how a tile is summed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from infersweep.serving.tensors import Shape
from infersweep_tvm.kernels.base import Weights
from infersweep_tvm.kernels.code import Buffer, Code, bits_as, cast, ceil_div, splat
from infersweep_tvm.kernels.layout import Axes, extent_of
from infersweep_tvm.kernels.steps import WORD, Portable, in_words
from infersweep_tvm.kernels.storage import Blocks
from infersweep_tvm.kernels.tiles import Panels, Stream, accumulate
from infersweep_tvm.library import Expr

MOST_DEPTH = 2**31 // (255 * 128)
"""Up to this depth, no sum overflows 32 bits."""


@dataclass(frozen=True, eq=False)
class IntegerWeights:
    values: NDArray[np.int8]
    scales: NDArray[np.float32]
    """One for each output column. A kernel's include the scale of a statically quantized input."""
    zero: int = 0
    """The input's byte for 0."""

    @property
    def shape(self) -> Shape:
        return self.values.shape

    @property
    def size(self) -> int:
        return self.values.size

    def with_values(self, values: NDArray[np.int8]) -> Self:
        return replace(self, values=values)


@dataclass(frozen=True)
class Integers:
    """Says that a product's input and weights are bytes.

    A packed panel holds, for each block of the depth, the sums to start from and then the weights'
    words. Those sums cancel the input's zero point. The columns' scales come last.
    """

    safe_words: int
    blocks: Blocks | None = None
    """The input's, if it is quantized dynamically."""

    def split(self, depth: Axes, step: Portable) -> tuple[int, Axes]:
        """The number of blocks, and the steps in each."""
        *outer, (run, _) = depth or ((1, 1),)
        size, taken = self.blocks.size if self.blocks else run, WORD * step.words
        return run // size, (*outer, (ceil_div(size, taken), taken))

    def panel_rows(self, depth: Axes, step: Portable) -> int:
        count, steps = self.split(depth, step)
        return count * (1 + extent_of(steps) * step.words) + 1

    def pack(self, weights: IntegerWeights, depth: Axes, step: Portable) -> Weights:
        """[group, depth, column] becomes [group, panel row, column], as 32-bit words."""
        (groups, _, columns), (count, steps) = weights.shape, self.split(depth, step)
        runs = weights.values.reshape(groups, count, extent_of(steps[:-1]), -1, columns)
        quads = in_words(runs, step.words).reshape(groups, count, -1, WORD, columns)
        rows = np.empty((groups, count, 1 + quads.shape[2], columns), np.int32)
        rows[:, :, 0] = (step.centre - weights.zero) * quads.sum((2, 3), np.int32)
        packed: Any = rows.view(np.int8).reshape(*rows.shape, WORD)
        for byte in range(WORD):
            packed[:, :, 1:, :, byte] = quads[:, :, :, byte]
        words = rows.reshape(groups, -1, columns).view(np.float32)
        return np.concatenate([words, weights.scales.reshape(groups, 1, columns)], 1)

    def multiply(
        self,
        code: Code,
        step: Portable,
        panels: Panels,
        inputs: Sequence[Buffer],
        rows: list[Expr],
        depth: Axes,
        start: Expr,
        into: Buffer,
        stream: Stream | None,
    ) -> None:
        """Sums one tile, and stores it as floats that still lack the columns' scales."""
        left, weights, blocks, lanes = inputs[0], inputs[-1], self.blocks, panels.lanes
        (count, steps), width = self.split(depth, step), panels.width
        block_steps = extent_of(steps)
        cells = [(row, vector) for row in range(len(rows)) for vector in range(panels.vectors)]
        places = {(row, vector): row * width + vector * lanes for row, vector in cells}
        with code.apart("tile"):
            scales = [blocks.scale_at(code, row) for row in rows] if blocks else []
            for place in places.values() if count > 1 else ():
                into.store(place, splat(0.0, lanes))
            for block in code.loop(count):
                first = code.let(start + block * (1 + block_steps * step.words) * width)

                def read(word: Expr, vector: int, first: Expr = first) -> Expr:
                    return weights.load(first + (1 + word) * width + vector * lanes, lanes)

                def fetch(number: Expr, block: Expr = block) -> None:
                    if stream:
                        at = block * block_steps + number
                        stream.fetch(at, count * block_steps, width * step.words)

                sums = {cell: code.register(bits_as(read(-1, cell[1]), "int32")) for cell in cells}
                starts = [row + block * (blocks.size if blocks else 0) for row in rows]
                accumulate(code, step, sums, left, starts, steps, read, fetch)
                for (row, vector), place in places.items():
                    total = cast(sums[row, vector].value, "float32")
                    if blocks:
                        total *= inputs[1].load(scales[row] + block * blocks.rows)
                    into.store(place, total + into.load(place, lanes) if count > 1 else total)
