"""Sentence embeddings, pooled as the model's authors pool them."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .pipeline import Outputs, Prediction, Row
from .text import Text

POOLS: dict[str, Callable[[NDArray[Any], NDArray[Any]], NDArray[Any]]] = {
    "cls_token": lambda states, _: states[0],
    "max_tokens": lambda states, _: states.max(0),
    "mean_tokens": lambda states, _: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0) / np.sqrt(len(states)),
    "weightedmean_tokens": lambda states, positions: np.average(states, 0, positions + 1),
    "lasttoken": lambda states, _: states[-1],
}
"""The pooling functions, by Sentence Transformers' names."""


class Embedder(Text):
    """One text gives its embedding, and two give their cosine similarity."""

    def encode(self, example: tuple[str, ...]) -> list[Row]:
        fitted = (self.fitted(*self.prompted(text)) for text in example)
        return [Row(self.arrays(tokens), length) for tokens, length in fitted]

    def decode(self, rows: Sequence[tuple[Row, Outputs]]) -> Prediction:
        vectors = [self._pooled(outputs[0], len(row.arrays["input_ids"])) for row, outputs in rows]
        if self.options["normalise"]:
            vectors = list(map(_unit, vectors))
        first, *second = (vector[: self.options.get("truncate_dim")] for vector in vectors)
        answer = float(_unit(first) @ _unit(second[0])) if second else first.tolist()
        length = max(row.context for row, _ in rows)
        return Prediction(answer, length=length, truncated=length > self.limit)

    def present(self, prediction: Prediction) -> Any:
        is_pair = isinstance(prediction.answer, float)
        return {"similarity" if is_pair else "embedding": prediction.answer}

    def _pooled(self, states: NDArray[Any], length: int) -> NDArray[Any]:
        if states.ndim == 1:  # the graph has already pooled
            return states
        # An older export lists its modes as `pooling`, in no order.
        names = self.options.get("pools") or [n for n in POOLS if n in self.options["pooling"]]
        positions = np.arange(min(self._unpooled_tokens, length - 1), length)
        return np.concatenate([POOLS[name](states[positions], positions) for name in names])

    @cached_property
    def _unpooled_tokens(self) -> int:
        """How many leading tokens pooling skips: the prompt and the special tokens before it."""
        if self.options.get("include_prompt", True) or not self.options["prompt"]:
            return 0
        ids = self.tokenize(*self.prompted(""))["input_ids"]
        return len(ids) - (ids[-1] in self.tokenizer.all_special_ids)


def _unit(vector: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(vector / (np.linalg.norm(vector) or 1))
