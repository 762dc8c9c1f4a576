"""Token classification: a tag for each word, read as entities."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from infersweep.serving.classes import softmax
from infersweep.serving.pipeline import Outputs, Prediction, Row, Setup
from infersweep.serving.spans import spans
from infersweep.serving.text import Text


class Tagger(Text):
    """An example is a list of words, or a text. A word takes the tag of its first token."""

    def __init__(self, folder: Path, setup: Setup) -> None:
        super().__init__(folder, setup, add_prefix_space=True)  # byte-level tokenizers insist

    def example(self, value: Any, context: str | None) -> Any:
        return value

    def encode(self, example: str | Sequence[str]) -> list[Row]:
        is_text = isinstance(example, str)
        encoding, length = self.fitted(
            example if is_text else list(example), is_split_into_words=not is_text
        )
        return [Row(self.arrays(encoding), (example, encoding, length))]

    def decode(self, rows: Sequence[tuple[Row, Outputs]]) -> Prediction:
        ((row, (logits, *_)),) = rows
        example, encoding, length = row.context
        first_tokens: dict[int, int] = {}
        for token, word in enumerate(encoding.word_ids()):
            if word is not None:
                first_tokens.setdefault(word, token)
        tags = ["O"] * (max(first_tokens, default=-1) + 1)
        for word, token in first_tokens.items():
            tags[word] = self.options["classes"][logits[token].argmax()]
        found = []
        for kind, first, last in spans(tags):
            entity = {"entity": kind, "score": float(softmax(logits[first_tokens[first]]).max())}
            if isinstance(example, str):
                start, end = encoding.word_to_chars(first).start, encoding.word_to_chars(last).end
                entity |= {"text": example[start:end].strip(), "start": start, "end": end}
            found.append(entity)
        return Prediction(spans(tags), {"entities": found}, length, length > self.limit)

    def present(self, prediction: Prediction) -> Any:
        return prediction.details["entities"]
