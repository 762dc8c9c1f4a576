"""Texts to tokens, and text classification."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from infersweep.serving.classes import Classifier
from infersweep.serving.pipeline import Outputs, Pipeline, Prediction, Row, Setup
from infersweep.serving.tensors import Arrays


class Text(Pipeline):
    """An example is a tuple of one text or two."""

    def __init__(self, folder: Path, setup: Setup, **tokenizer_options: Any) -> None:
        super().__init__(folder, setup)
        self.limit = setup.shape[1]
        self.tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=self.options["trusted"], **tokenizer_options
        )
        if self.options["pads"]:
            # The model's own id comes first: a decoder finds a text's last token by it.
            ids = self.options["pad_id"], self.tokenizer.pad_token_id, 0
            self.padding = {"input_ids": next(one for one in ids if one is not None)}

    def example(self, value: Any, context: str | None) -> Any:
        return (value,) if context is None else (value, context)

    def tokenize(self, *texts: Any, **options: Any) -> Any:
        segments = self.options["segments"]
        return self.tokenizer(*texts, return_token_type_ids=segments, verbose=False, **options)

    def fitted(self, *texts: Any, **options: Any) -> tuple[Any, int]:
        """The encoding, cut to the limit, and its length before the cut."""
        encoding = self.tokenize(*texts, **options)
        if (length := len(encoding["input_ids"])) > self.limit:
            encoding = self.tokenize(*texts, truncation=True, max_length=self.limit, **options)
        return encoding, length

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
        encoding, length = self.fitted(*example)
        return [Row(self.arrays(encoding), length)]

    def decode(self, rows: Sequence[tuple[Row, Outputs]]) -> Prediction:
        ((row, outputs),) = rows
        return Prediction(*self.choose(outputs[0]), row.context, row.context > self.limit)
