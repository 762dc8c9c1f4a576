"""Tokenization for all text tasks, and text classification."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from .classes import Classifier
from .pipeline import Outputs, Pipeline, Prediction, Row, Setup
from .tensors import Arrays, RefusedError
from .unicode import unreadable


def readable(text: Any) -> Any:
    if isinstance(text, str) and (reason := unreadable(text)):
        raise RefusedError(f"Cannot read the input: {reason}")
    return text


class Text(Pipeline):
    """An example is a tuple of one or two texts. Options that old exports lack use `get`."""

    needs_offsets = False

    def __init__(self, folder: Path, setup: Setup, **tokenizer_options: Any) -> None:
        super().__init__(folder, setup)
        self.limit = setup.shape[1]
        if self.options.get("sentencepiece") and not find_spec("sentencepiece"):
            raise RefusedError(
                "The tokenizer is a SentencePiece file: pip install sentencepiece protobuf"
            )
        self.tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=self.options["trusted"], **tokenizer_options
        )
        if self.needs_offsets and not self.tokenizer.is_fast:
            raise RefusedError(
                f"{type(self.tokenizer).__name__} gives no character offsets for its tokens. "
                "Name one that has a tokenizer.json: model.tokenizer=FOLDER or HUB_ID."
            )
        if self.options["pads"]:
            # Prefer the config's pad id: a decoder uses it to find a text's last token.
            ids = self.options["pad_id"], self.tokenizer.pad_token_id, 0
            self.padding = {"input_ids": next(one for one in ids if one is not None)}

    def example(self, value: Any, context: str | None) -> Any:
        return tuple(map(readable, (value,) if context is None else (value, context)))

    def prompted(self, first: str, *others: str, prompt: str | None = None) -> list[str]:
        """The texts as Sentence Transformers hands them to the tokenizer."""
        texts = [(self.options.get("prompt", "") if prompt is None else prompt) + first, *others]
        return [text.lower() for text in texts] if self.options.get("lowercase") else texts

    def tokenize(self, *texts: Any, **options: Any) -> Any:
        segments = self.options["segments"]
        return self.tokenizer(*texts, return_token_type_ids=segments, verbose=False, **options)

    def bare(self, text: str) -> Any:
        """The text's `tokenizers.Encoding`, with no special tokens. Needs a fast tokenizer."""
        return self.tokenize(text, add_special_tokens=False).encodings[0]

    def fitted(self, *texts: Any, **options: Any) -> tuple[Any, int]:
        """The encoding, cut to the limit, and its length before the cut."""
        if self.tokenizer.is_fast and not self.needs_offsets:
            return self._fitted_ids(texts[0], *filter(None, texts[1:]))  # "" makes no pair
        encoding = self.tokenize(*texts, **options)
        if (length := len(encoding["input_ids"])) > self.limit:
            encoding = self.tokenize(*texts, truncation=True, max_length=self.limit, **options)
        return encoding, length

    def _fitted_ids(self, *texts: str) -> tuple[Any, int]:
        """Truncates as `longest_first` does, without its costly pairing of the overflows."""
        special = self.tokenizer.num_special_tokens_to_add(pair=len(texts) == 2)
        room = max(0, self.limit - special)
        sides, counts = zip(*(self._cut(self.bare(text), room) for text in texts), strict=True)
        if len(sides) == 2:
            shorter = min(*counts, room // 2)
            first = room - shorter if counts[0] > counts[1] else shorter
            self._cut(sides[0], first)
            self._cut(sides[1], room - first)
        joined = self.tokenizer.backend_tokenizer.post_process(*sides)
        encoding = {"input_ids": joined.ids}
        is_usual = "token_type_ids" in self.tokenizer.model_input_names
        if is_usual if self.options["segments"] is None else self.options["segments"]:
            encoding["token_type_ids"] = joined.type_ids
        return encoding, sum(counts) + special

    def _cut(self, tokens: Any, most: int) -> tuple[Any, int]:
        """Truncates the tokens in place. Returns them, and their count before truncation."""
        count = len(tokens)
        for length in most + 1, most:  # an encoding keeps the last overflow, so keep that small
            tokens.truncate(length, direction=self.tokenizer.truncation_side)
        return tokens, count

    @staticmethod
    def arrays(encoding: Mapping[str, Sequence[int]]) -> Arrays:
        ids = np.array(encoding["input_ids"], np.int64)
        return {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.array(encoding.get("token_type_ids", ids * 0)),
            "position_ids": np.arange(len(ids)),
        }


class TextClassifier(Text, Classifier):
    def encode(self, example: tuple[str, ...]) -> list[Row]:
        first, *second = example
        documents = (self.options.get("document_prompt", "") + text for text in second)
        encoding, length = self.fitted(*self.prompted(first, *documents))
        return [Row(self.arrays(encoding), length)]

    def decode(self, rows: Sequence[tuple[Row, Outputs]]) -> Prediction:
        ((row, outputs),) = rows
        return Prediction(*self.choose(outputs[0]), row.context, row.context > self.limit)
