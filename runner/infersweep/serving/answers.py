"""Extractive question answering, with long contexts in overlapping windows."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from .classes import softmax
from .pipeline import Outputs, Prediction, Row
from .tensors import RefusedError
from .text import Text, readable

# In tokens, as in Transformers' question-answering example.
MAX_QUESTION, MAX_ANSWER, WINDOW_OVERLAP = 64, 30, 128
_CANDIDATES = 12  # spans per window, as in Transformers' pipeline
# Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese, where a tokenizer's "word" is a clause.
_WITHOUT_SPACES = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")


class _Window(NamedTuple):
    context: str
    first: int
    """The index in the row at which the context's tokens start."""
    offsets: NDArray[Any]
    """The character range of each of those tokens in the context."""
    words: NDArray[Any]
    """The word index of each of those tokens."""
    may_abstain: bool
    question_cut: bool

    def edge(self, token: int, side: int) -> int:
        """Where the token's word starts (side 0) or ends (side 1)."""
        pieces = self.offsets[self.words == self.words[token]]
        word = pieces[0, 0], pieces[-1, 1]
        is_clause = _WITHOUT_SPACES.search(self.context, *word)
        return int((self.offsets[token] if is_clause else word)[side])


class Answerer(Text):
    """An example is a question, its context, and whether "no answer" is allowed."""

    needs_offsets = True

    def example(self, value: Any, context: str | None) -> Any:
        if not context:
            raise RefusedError("This model answers a question about a text. Give that as context.")
        return readable(value), readable(context), False

    def encode(self, example: tuple[str, str, bool]) -> list[Row]:
        question, context, may_abstain = example
        room = self.limit - self.tokenizer.num_special_tokens_to_add(pair=True)
        if room < 4:
            raise RefusedError(f"{self.limit} tokens cannot hold a question and its context.")
        text = self._shortened(question, min(MAX_QUESTION, room // 2))
        # Slicing one encoding takes a fraction of the memory of the tokenizer's overflow windows.
        whole = self.tokenize(text, context, return_attention_mask=False)
        (tokens,), arrays = whole.encodings, self.arrays(whole)
        inside = np.flatnonzero(np.array(tokens.sequence_ids) == 1)
        total, first = len(tokens), int(inside[0]) if len(inside) else 0
        offsets = np.fromiter(map(tokens.token_to_chars, inside), "2i4", len(inside))
        words = np.fromiter(map(tokens.token_to_word, inside), "i4", len(inside))
        size = self.limit - (total - len(inside))
        overlap = min(WINDOW_OVERLAP, size // 2)
        rows, is_cut = [], text != question
        for start in range(0, max(1, len(inside) - overlap), size - overlap):
            part = slice(start, start + size)
            kept = np.r_[:first, inside[part], first + len(inside) : total]
            sliced = {name: array[kept] for name, array in arrays.items()}
            window = _Window(context, first, offsets[part], words[part], may_abstain, is_cut)
            rows.append(Row(sliced | {"position_ids": np.arange(len(kept))}, window))
        return rows

    def _shortened(self, question: str, most: int) -> str:
        while len(tokens := self.bare(question)) > most:
            far = tokens.token_to_chars(min(4 * most, len(tokens) - 1))[1]
            question = question[: len(question) * 9 // 10]
            while len(question) > far:  # surely too long still, so not worth tokenizing
                question = question[: len(question) * 9 // 10]
        return question

    def decode(self, rows: Sequence[tuple[Row, Outputs]]) -> Prediction:
        """Decodes as Transformers' pipeline does.

        Spans grow to whole words, and spans with the same text add their scores. The result is "no
        answer" only if every window scores that above the best span.
        """
        answers: dict[str, dict[str, Any]] = {}
        none = {"start": 0, "end": 0, "score": 1.0}
        for row, (starts, ends, *_) in rows:
            window = row.context
            tokens = np.r_[0, window.first : window.first + len(window.words)]
            opens, closes = softmax(starts[tokens]), softmax(ends[tokens])
            none["score"] = min(none["score"], float(opens[0] * closes[0]))
            for first, last, score in _likeliest(opens[1:], closes[1:]):
                start, end = window.edge(first, 0), window.edge(last, 1)
                new = {"start": start, "end": end, "score": 0.0}
                answers.setdefault(window.context[start:end].lower(), new)["score"] += score
        spans = [*answers.values(), none] if window.may_abstain else [*answers.values()]
        span = max(spans, key=lambda one: one["score"], default=none | {"score": 0.0})
        answer = window.context[span["start"] : span["end"]]
        length = max(len(row.arrays["input_ids"]) for row, _ in rows)
        return Prediction(answer, span, length, truncated=window.question_cut)

    def present(self, prediction: Prediction) -> Any:
        return {"answer": prediction.answer, **prediction.details}


def _likeliest(opens: NDArray[Any], closes: NDArray[Any]) -> Iterator[tuple[int, int, float]]:
    """The first token, last token and probability of the best spans."""
    following = sliding_window_view(np.pad(closes, (0, MAX_ANSWER)), MAX_ANSWER)[:-1]
    scores = (opens[:, None] * following).ravel()
    for index in np.argsort(-scores, kind="stable")[:_CANDIDATES].tolist():
        if scores[index] > 0:
            first, more = divmod(index, MAX_ANSWER)
            yield first, first + more, float(scores[index])
