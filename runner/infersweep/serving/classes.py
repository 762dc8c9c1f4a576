"""Turns a classifier's output into classes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .pipeline import Pipeline, Prediction


def softmax(logits: NDArray[Any]) -> NDArray[Any]:
    powers = np.exp(logits - logits.max(-1, keepdims=True), dtype=float)
    return np.asarray(powers / powers.sum(-1, keepdims=True))


class Classifier(Pipeline):
    def choose(self, output: NDArray[Any]) -> tuple[Any, dict[str, Any]]:
        scores = output = output.reshape(-1)
        if self.options["activation"] == "softmax":
            scores = softmax(output)
        elif self.options["activation"] == "sigmoid":
            scores = 0.5 + 0.5 * np.tanh(output / 2)
        elif self.options["activation"] == "tanh":
            scores = np.tanh(output)
        top = np.argsort(-output, kind="stable")[:5]
        # A single score is used for ranking, where a saturated sigmoid would hide its errors.
        numbers = output if len(output) == 1 else scores
        answer = int(top[0]) if self.options["chooses_one"] else numbers.tolist()
        return answer, {"top": top.tolist(), "probabilities": scores[top].tolist()}

    def present(self, prediction: Prediction) -> Any:
        pairs = zip(prediction.details["top"], prediction.details["probabilities"], strict=True)
        return [{"label": self.options["classes"][top], "score": score} for top, score in pairs]
