"""Sentence embeddings, pooled as the model's authors pool them."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

from .pipeline import Outputs, Prediction, Row, Setup
from .tensors import RefusedError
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
_ACTIVATIONS: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: x.clip(min=0),
    "Sigmoid": lambda x: 0.5 + 0.5 * np.tanh(x / 2),
    "SiLU": lambda x: x * (0.5 + 0.5 * np.tanh(x / 2)),
    "GELU": lambda x: x * (0.5 + 0.5 * np.vectorize(math.erf)(x / math.sqrt(2))),
}


class Embedder(Text):
    """One text gives its embedding, and two give their cosine similarity.

    In place of a text, an example may hold a role (`query` or `document`) and a text.
    """

    def __init__(self, folder: Path, setup: Setup) -> None:
        super().__init__(folder, setup)
        layers = self.options.get("dense", ())
        self._dense = [(layer, load_file(folder / layer["file"])) for layer in layers]
        self._prompts = {"": self.options.get("prompt", ""), **self.options.get("prompts", {})}
        self._unpooled = {role: self._unpooled_tokens(text) for role, text in self._prompts.items()}

    def example(self, value: Any, context: str | None) -> Any:
        texts = super().example(value, context)
        is_search = context is not None and self.options.get("searches")
        return tuple(zip(("query", "document"), texts, strict=True)) if is_search else texts

    def with_role(self, example: Any, role: str) -> Any:
        if role not in self._prompts or len(example) > 1:
            raise RefusedError("A role goes with one text, and is `query` or `document`.")
        return ((role, *example),)

    def encode(self, example: tuple[str | tuple[str, str], ...]) -> list[Row]:
        rows = []
        for role, text in (("", one) if isinstance(one, str) else one for one in example):
            tokens, length = self.fitted(*self.prompted(text, prompt=self._prompts[role]))
            rows.append(Row(self.arrays(tokens), (length, role)))
        return rows

    def decode(self, rows: Sequence[tuple[Row, Outputs]]) -> Prediction:
        vectors = [self._pooled(outputs[0], row) for row, outputs in rows]
        if self.options["normalise"]:
            vectors = list(map(_unit, vectors))
        first, *second = (vector[: self.options.get("truncate_dim")] for vector in vectors)
        answer = float(_unit(first) @ _unit(second[0])) if second else first.tolist()
        length = max(row.context[0] for row, _ in rows)
        return Prediction(answer, length=length, truncated=length > self.limit)

    def present(self, prediction: Prediction) -> Any:
        is_pair = isinstance(prediction.answer, float)
        return {"similarity" if is_pair else "embedding": prediction.answer}

    def _pooled(self, states: NDArray[Any], row: Row) -> NDArray[Any]:
        if states.ndim == 1:  # the graph has already pooled
            return states
        # An older export lists its modes as `pooling`, in no order.
        names = self.options.get("pools") or [n for n in POOLS if n in self.options["pooling"]]
        length = len(row.arrays["input_ids"])
        positions = np.arange(min(self._unpooled[row.context[1]], length - 1), length)
        vector = np.concatenate([POOLS[name](states[positions], positions) for name in names])
        for layer, weights in self._dense:
            given = _unit(vector) if layer["normalise_first"] else vector
            summed = weights["linear.weight"] @ given + weights.get("linear.bias", 0)
            vector = _ACTIVATIONS[layer["activation"]](summed)
            if layer["residual"]:
                vector += (
                    weights["residual.weight"] @ given if "residual.weight" in weights else given
                )
        return vector

    def _unpooled_tokens(self, prompt: str) -> int:
        """How many leading tokens pooling skips: the prompt and the special tokens before it."""
        if self.options.get("include_prompt", True) or not prompt:
            return 0
        ids = self.tokenize(*self.prompted("", prompt=prompt))["input_ids"]
        return len(ids) - (ids[-1] in self.tokenizer.all_special_ids)


def _unit(vector: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(vector / (np.linalg.norm(vector) or 1))
