"""Sentence embeddings, pooled as the model's authors pool them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infersweep.serving.pipeline import Outputs, Prediction, Row
from infersweep.serving.text import Text

POOLS: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "cls_token": lambda states: states[0],
    "max_tokens": lambda states: states.max(0),
    "mean_tokens": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / np.sqrt(len(states)),
    "weightedmean_tokens": lambda states: np.average(states, 0, np.arange(len(states)) + 1),
    "lasttoken": lambda states: states[-1],
}
"""By Sentence Transformers' names, in the order that it joins them."""


class Embedder(Text):
    """One text gives its embedding, and two give their cosine similarity."""

    def encode(self, example: tuple[str, ...]) -> list[Row]:
        return [Row(self.arrays(tokens), length) for tokens, length in map(self.fitted, example)]

    def decode(self, rows: Sequence[tuple[Row, Outputs]]) -> Prediction:
        vectors = [self._pooled(outputs[0], len(row.arrays["input_ids"])) for row, outputs in rows]
        units = [vector / (np.linalg.norm(vector) or 1) for vector in vectors]
        if len(vectors) == 2:
            answer = float(units[0] @ units[1])
        else:
            answer = (units if self.options["normalise"] else vectors)[0].tolist()
        length = max(row.context for row, _ in rows)
        return Prediction(answer, length=length, truncated=length > self.limit)

    def present(self, prediction: Prediction) -> Any:
        is_pair = isinstance(prediction.answer, float)
        return {"similarity" if is_pair else "embedding": prediction.answer}

    def _pooled(self, states: NDArray[Any], length: int) -> NDArray[Any]:
        if states.ndim == 1:  # the graph pools for itself
            return states
        modes = (pool for name, pool in POOLS.items() if name in self.options["pooling"])
        return np.concatenate([pool(states[:length]) for pool in modes])
