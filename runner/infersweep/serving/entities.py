"""Token classification: a tag for each word, read as entities."""

from collections.abc import Sequence
from functools import cached_property
from statistics import fmean
from typing import Any

from .classes import softmax
from .pipeline import Outputs, Prediction, Row
from .spans import spans
from .text import Text, readable


class Tagger(Text):
    """An example is a list of words, or a text. A word takes the tag of its first token.

    Only WordPiece marks where a text's words are. With other tokenizers each token of a text is
    tagged alone. These are Transformers' aggregation strategies `first` and `simple`.
    """

    needs_offsets = True

    @cached_property
    def _for_words(self) -> Text:
        """The tagger for lists of words, which need a prefix space with byte-level tokenizers."""
        return Tagger(self.folder, self.setup, add_prefix_space=True)

    @cached_property
    def _marks_words(self) -> bool:
        model = self.tokenizer.backend_tokenizer.model
        return bool(getattr(model, "continuing_subword_prefix", None))

    def example(self, value: Any, context: str | None) -> Any:
        return readable(value) if isinstance(value, str) else list(map(readable, value))

    def encode(self, example: str | Sequence[str]) -> list[Row]:
        if isinstance(example, str):
            encoding, length = self.fitted(example)
        else:
            encoding, length = self._for_words.fitted(list(example), is_split_into_words=True)
        return [Row(self.arrays(encoding), (example, encoding, length))]

    def decode(self, rows: Sequence[tuple[Row, Outputs]]) -> Prediction:
        ((row, (logits, *_)),) = rows
        example, encoding, length = row.context
        is_text = isinstance(example, str)
        by_word = not is_text or self._marks_words
        words: dict[int, list[int]] = {}
        for token, word in enumerate(encoding.word_ids()):
            if word is not None:
                words.setdefault(word if by_word else len(words), []).append(token)
        tags = ["O"] * (max(words, default=-1) + 1)
        for word, tokens in words.items():
            tags[word] = self.options["classes"][logits[tokens[0]].argmax()]
        found = []
        for kind, first, last in spans(tags):
            firsts = [words[word][0] for word in range(first, last + 1)]
            entity = {"entity": kind, "score": fmean(softmax(logits[firsts]).max(-1))}
            if is_text:
                start = encoding.token_to_chars(firsts[0]).start
                end = encoding.token_to_chars(words[last][-1]).end
                entity |= {"text": example[start:end].strip(), "start": start, "end": end}
            found.append(entity)
        return Prediction(spans(tags), {"entities": found}, length, length > self.limit)

    def present(self, prediction: Prediction) -> Any:
        return prediction.details["entities"]
