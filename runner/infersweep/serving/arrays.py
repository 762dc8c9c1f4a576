"""A model that is known only by its tensors."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from infersweep.serving.pipeline import Outputs, Pipeline, Prediction, Row
from infersweep.serving.tensors import Arrays, Session, feed_for, read_arrays

_MOST_VALUES = 2048


class Tensors(Pipeline):
    """An example is an .npz file with the inputs of one whole call. Nothing is safe to pad."""

    def encode(self, example: Path) -> list[Row]:
        return [Row(read_arrays(example))]

    def batches(self, examples: Iterable[Any]) -> Iterator[tuple[list[tuple[int, Row]], Arrays]]:
        for number, (row,) in enumerate(map(self.encode, examples)):
            yield [(number, row)], row.arrays

    def predict(self, session: Session, examples: Iterable[Any]) -> Iterator[Prediction]:
        for ((_, row),), arrays in self.batches(examples):
            yield self.decode([(row, [*session.run(feed_for(session.inputs, arrays)).values()])])

    def decode(self, rows: Sequence[tuple[Row, Outputs]]) -> Prediction:
        """Of a large output it keeps a fixed sample."""
        kept = []
        for output in rows[0][1]:
            values = output.reshape(-1)
            if values.size > _MOST_VALUES:
                values = np.random.default_rng(0).choice(values, _MOST_VALUES, replace=False)
            kept.append(values.tolist())
        return Prediction(kept)

    def present(self, prediction: Prediction) -> Any:
        return prediction.answer
