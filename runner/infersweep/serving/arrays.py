"""The pipeline of a model that is run on plain arrays."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from .pipeline import Outputs, Pipeline, Prediction, Row, Setup
from .tensors import Arrays, Session, feed_for, read_arrays

_MOST_VALUES = 2048

Part = tuple[Path, range | None]
"""An .npz file, and the rows of it that make one call. None means the whole file."""


def rows_of(arrays: Arrays, rows: range | None) -> Arrays:
    """Takes these rows of each array. A short last batch wraps around to the first rows."""
    if rows is None:
        return arrays
    return {n: a.take(rows, 0, mode="wrap") if a.ndim else a for n, a in arrays.items()}


class Tensors(Pipeline):
    """An example is the inputs of one whole call. Unknown inputs cannot be padded safely."""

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
        """Keeps the outputs for a person to read: a fixed sample, if an output is large."""
        kept = []
        for output in rows[0][1]:
            values = output.reshape(-1)
            if values.size > _MOST_VALUES:
                values = np.random.default_rng(0).choice(values, _MOST_VALUES, replace=False)
            kept.append(values.tolist())
        return Prediction(kept)
