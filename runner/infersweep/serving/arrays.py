"""A model that is known only by its tensors."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from .pipeline import Outputs, Pipeline, Prediction, Row, Setup
from .tensors import Arrays, Session, feed_for, read_arrays

_MOST_VALUES = 2048

Part = tuple[Path, range | None]
"""An .npz file, and the rows of it that make one call, unless all of it does."""


def rows_of(arrays: Arrays, rows: range | None) -> Arrays:
    """A last call that is short of rows is filled from the first ones."""
    if rows is None:
        return arrays
    return {n: a.take(rows, 0, mode="wrap") if a.ndim else a for n, a in arrays.items()}


class Tensors(Pipeline):
    """An example is the inputs of one whole call. Nothing is safe to pad."""

    def __init__(self, folder: Path, setup: Setup) -> None:
        super().__init__(folder, setup)
        self._read = lru_cache(1)(read_arrays)

    def encode(self, example: Part) -> list[Row]:
        return [Row(rows_of(self._read(example[0]), example[1]))]

    def batches(self, examples: Iterable[Any]) -> Iterator[tuple[list[tuple[int, Row]], Arrays]]:
        for number, (row,) in enumerate(map(self.encode, examples)):
            yield [(number, row)], row.arrays

    def run(self, session: Session, examples: Iterable[Any]) -> Iterator[list[tuple[Row, Outputs]]]:
        for ((_, row),), arrays in self.batches(examples):
            yield [(row, self.picked(session.run(feed_for(session.inputs, arrays))))]

    def decode(self, rows: Sequence[tuple[Row, Outputs]]) -> Prediction:
        """Of a large output it keeps a fixed sample, for a person to read."""
        kept = []
        for output in rows[0][1]:
            values = output.reshape(-1)
            if values.size > _MOST_VALUES:
                values = np.random.default_rng(0).choice(values, _MOST_VALUES, replace=False)
            kept.append(values.tolist())
        return Prediction(kept)
