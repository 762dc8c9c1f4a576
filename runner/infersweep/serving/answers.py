"""Extractive question answering, with long contexts in overlapping windows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from infersweep.serving.classes import softmax
from infersweep.serving.pipeline import Outputs, Prediction, Row
from infersweep.serving.tensors import RefusedError
from infersweep.serving.text import Text

# In tokens, as in Transformers' question-answering example.
MAX_QUESTION, MAX_ANSWER, WINDOW_OVERLAP = 64, 30, 128


class _Window(NamedTuple):
    context: str
    offsets: dict[int, tuple[int, int]]
    """Where each token of the context lies in it."""
    may_abstain: bool
    question_cut: bool


class Answerer(Text):
    """An example is a question, its context, and whether the answer may be that there is none."""

    def example(self, value: Any, context: str | None) -> Any:
        if not context:
            raise RefusedError(
                "This model answers a question about a text. Give it as the context."
            )
        return value, context, False

    def encode(self, example: tuple[str, str, bool]) -> list[Row]:
        question, context, may_abstain = example
        room = self.limit - self.tokenizer.num_special_tokens_to_add(pair=True)
        if room < 4:
            raise RefusedError(f"{self.limit} tokens cannot hold a question and its context.")
        text = question
        while (used := len(self.tokenizer.tokenize(text))) > min(MAX_QUESTION, room // 2):
            text = text[: len(text) * 9 // 10]
        windows = self.tokenize(
            text,
            context,
            truncation="only_second",
            max_length=self.limit,
            stride=min(WINDOW_OVERLAP, (room - used) // 2),
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )
        rows = []
        for number, offsets in enumerate(windows["offset_mapping"]):
            parts = enumerate(windows.sequence_ids(number))
            inside = {token: offsets[token] for token, part in parts if part == 1}
            arrays = self.arrays({name: values[number] for name, values in windows.items()})
            rows.append(Row(arrays, _Window(context, inside, may_abstain, text != question)))
        return rows

    def decode(self, rows: Sequence[tuple[Row, Outputs]]) -> Prediction:
        """The best span of all windows, or none if every window prefers its first token."""
        best, abstention, span = -np.inf, np.inf, {"start": 0, "end": 0, "score": 0.0}
        for row, (starts, ends, *_) in rows:
            window = row.context
            abstention = min(abstention, starts[0] + ends[0])
            if tokens := list(window.offsets):
                sums = starts[tokens, None] + ends[None, tokens]
                allowed = np.tril(np.triu(np.ones(sums.shape, bool)), MAX_ANSWER - 1)
                first, last = divmod(int(np.where(allowed, sums, -np.inf).argmax()), len(tokens))
                if sums[first, last] > best:
                    best = sums[first, last]
                    opens, closes = (softmax(logits[[*tokens, 0]]) for logits in (starts, ends))
                    span = {
                        "start": window.offsets[tokens[first]][0],
                        "end": window.offsets[tokens[last]][1],
                        "score": float(opens[first] * closes[last]),
                    }
        abstains = window.may_abstain and abstention > best
        return Prediction(
            "" if abstains else window.context[span["start"] : span["end"]],
            span,
            length=max(len(row.arrays["input_ids"]) for row, _ in rows),
            truncated=window.question_cut,
        )

    def present(self, prediction: Prediction) -> Any:
        return {"answer": prediction.answer, **prediction.details}
