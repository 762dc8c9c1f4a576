"""What the text tasks share: shapes, generated tokens, and rows of token ids."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from infersweep.backend import Session
from infersweep.errors import InputError
from infersweep.shapes import Arrays, Shapes
from infersweep.tasks.base import Task, one_shape
from infersweep.tasks.feeding import run_rows

INPUT_NAMES = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", ".model")
# These number their positions from just past the padding token's id.
_POSITIONS_AFTER_PADDING = ("roberta", "camembert", "mpnet", "longformer")


class TextTask(Task):
    """On its own, it times an encoder without a head."""

    default_length = 128

    def shapes(self, requested: Shapes) -> Shapes:
        config = self.source.config
        limit = config.get("max_position_embeddings") or config.get("n_positions") or -1
        if any(family in config.get("model_type", "") for family in _POSITIONS_AFTER_PADDING):
            limit -= self._pad_id + 1
        default = min(self.default_length, limit) if limit > 0 else self.default_length
        batch, length = one_shape(requested, (1, default), "batch x length")
        if 0 < limit < length and config.get("position_biased_input", True):
            raise InputError(
                f"This model cannot take input_shape {batch}x{length}: it has positions for "
                f"{limit} tokens. Use input_shape={batch}x{limit} or shorter."
            )
        return dict.fromkeys(INPUT_NAMES, (batch, length))

    def samples(self, shapes: Shapes) -> list[Arrays]:
        shape = shapes["input_ids"]
        vocabulary = np.setdiff1d(np.arange(self.source.config["vocab_size"]), self._pad_id)
        ids = np.random.default_rng(0).choice(vocabulary, shape)
        positions = np.broadcast_to(np.arange(shape[1]), shape)
        full = dict(zip(INPUT_NAMES, (ids, ids * 0 + 1, ids * 0, positions), strict=True))
        real = positions <= shape[1] // 2  # a build that ignores the mask must not pass
        padded = {"input_ids": np.where(real, ids, self._pad_id), "attention_mask": real}
        return [full, full | padded]

    def require_tokenizer(self) -> None:
        if not any(file.name.endswith(_TOKENIZER_FILES) for file in self.source.files):
            raise InputError(
                f"{self.source.path} has no tokenizer to read the data with. Save it there with "
                "tokenizer.save_pretrained()."
            )

    @cached_property
    def tokenizer(self) -> Any:
        return self.load_preprocessor("AutoTokenizer")

    def tokenize(self, *texts: str, **options: Any) -> Any:
        # Some tokenizers leave out segments that their model reads, and some models have none.
        segments = self.source.config.get("type_vocab_size")
        with_segments = None if segments is None else segments > 1
        return self.tokenizer(*texts, return_token_type_ids=with_segments, **options)

    def run_tokens(
        self, session: Session, encodings: Iterable[Mapping[str, Sequence[int]]]
    ) -> Iterator[Arrays]:
        def row(encoding: Mapping[str, Sequence[int]]) -> Arrays:
            ids = np.array(encoding["input_ids"])
            segments = np.array(encoding.get("token_type_ids", ids * 0))
            arrays = ids, np.ones_like(ids), segments, np.arange(len(ids))
            return dict(zip(INPUT_NAMES, arrays, strict=True))

        return run_rows(session, map(row, encodings), padding={"input_ids": self._pad_id})

    @property
    def _pad_id(self) -> int:
        return self.source.config.get("pad_token_id") or 0
