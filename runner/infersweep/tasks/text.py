"""What the text tasks share: the inputs' roles and shapes, and generated tokens."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from infersweep.errors import InputError
from infersweep.manifest import Model
from infersweep.model.source import Source, descriptions, settings_in
from infersweep.serving.tensors import Arrays, Shape, Shapes, TensorSpec, format_shapes
from infersweep.tasks.base import Task
from infersweep.tasks.sentence_config import sentence_config

_ROLES = {
    "mask": "attention_mask",
    "type": "token_type_ids",
    "segment": "token_type_ids",
    "position": "position_ids",
}
_TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json")
# These model types start their position ids at the padding token's id plus one.
_POSITIONS_AFTER_PADDING = ("roberta", "camembert", "mpnet", "longformer")
_NO_LIMIT = 10**7  # a tokenizer without a limit states 1e30
_LONGEST_CHECKED = 512  # attention's memory grows with the square of the length


def role_of(name: str) -> str:
    return next((role for word, role in _ROLES.items() if word in name.lower()), "input_ids")


class TextTask(Task):
    libraries: tuple[str, ...] = ("transformers", "tokenizers")
    default_length = 128

    def __init__(self, source: Source, model: Model) -> None:
        super().__init__(source, model)
        if not source.header:  # a session uses only the inputs that its model has
            roles = dict.fromkeys(["input_ids", *_ROLES.values()])
            self.inputs = dict.fromkeys(roles, TensorSpec("int64", ("batch", "length")))
        self.names = {role_of(name): name for name in self.inputs}
        if len(self.names) < len(self.inputs) or "input_ids" not in self.names:
            raise InputError(
                f"Cannot tell which of {', '.join(self.inputs)} takes the token ids. A text model "
                "has one such input, and may have others named like a mask, segments or positions. "
                "To run it on plain tensors, set model.task=tensors."
            )
        self.ids = ids = self.inputs[self.names["input_ids"]]
        if len(ids.dims or ()) > 2:
            raise InputError(
                f"{source.task} is a task for texts, and {self.names['input_ids']} is "
                f"{ids.describe()}. Set model.task=tensors, and score it on .npz files."
            )
        # Padding needs a mask, except in a fixed-length model, which always sees padding.
        self.pads_rows = bool(ids.fixed(1)) or "attention_mask" in self.names
        self.pad_id = source.config.get("pad_token_id") or 0
        self.sentence = sentence_config(source)
        self.positions, self.longest = self._lengths()
        self.usual_shape = 1, min(self.default_length, self.longest or self.default_length)
        names = [file.name for file in descriptions(source.described_in)]
        has_vocabulary = any(name.endswith(_TOKENIZER_FILES) for name in names)
        self.sentencepiece = not has_vocabulary and any(name.endswith(".model") for name in names)
        if self.sentencepiece and find_spec("sentencepiece"):
            self.libraries += ("sentencepiece", "protobuf")
        if not (has_vocabulary or self.sentencepiece):
            self.only_arrays = (
                f"{source.path} has no tokenizer to read texts with. Name one: "
                "model.tokenizer=FOLDER or HUB_ID."
            )

    def _lengths(self) -> tuple[int | None, int | None]:
        """The model's number of positions, and the length to which texts are truncated."""
        config, folder = self.source.config, self.source.described_in
        positions = config.get("max_position_embeddings") or config.get("n_positions") or 0
        if any(name in config.get("model_type", "") for name in _POSITIONS_AFTER_PADDING):
            positions -= self.pad_id + 1
        tokenizer = settings_in(folder / "tokenizer_config.json") if folder else {}
        configured = self.sentence.max_seq_length or tokenizer.get("model_max_length") or 0
        known = [int(length) for length in (positions, configured) if 0 < length < _NO_LIMIT]
        return positions if positions > 0 else None, min(known, default=None)

    def require_pipeline(self) -> None:
        super().require_pipeline()
        if self.sentencepiece and "sentencepiece" not in self.libraries:
            raise InputError(
                f"The tokenizer in {self.source.described_in} is only a SentencePiece .model file. "
                "To read it: pip install sentencepiece. Or name one that has a tokenizer.json: "
                "model.tokenizer=FOLDER or HUB_ID."
            )

    @property
    def longest_shape(self) -> Shape | None:
        rows = self.ids.fixed(0) or 1
        return None if self.ids.fixed(1) else (rows, self.longest or _LONGEST_CHECKED)

    def traced_shape(self, shapes: Shapes) -> Shape:
        """One shape for all jobs, so that they share one export."""
        return 2, min(16, self.longest or 16)

    def checkpoint_inputs(self) -> dict[str, TensorSpec]:
        return dict(list(self.inputs.items())[: 3 if self.options()["segments"] else 2])

    def options(self) -> dict[str, Any]:
        # Some tokenizers leave out segments that their model reads, and some models have none.
        kinds = self.source.config.get("type_vocab_size")
        return super().options() | {
            "pads": self.pads_rows,
            "pad_id": self.source.config.get("pad_token_id"),
            "segments": None if kinds is None else kinds > 1,
            "longest": self.longest,
            "prompt": self.sentence.prompt,
            "lowercase": self.sentence.lowercase,
            "sentencepiece": self.sentencepiece,
        }

    def gears(self, requested: Shapes, dynamic_dims: Sequence[Shape] | None = None) -> list[Shapes]:
        gears = super().gears(requested, dynamic_dims)
        for gear in gears:
            (shape, *others) = set(gear.values())
            if others or len(shape) != 2:
                raise InputError(
                    f"This model cannot take input_shape {format_shapes(gear)}. Its inputs share "
                    "one shape, batch x length, such as input_shape=1x128."
                )
            is_absolute = self.source.config.get("position_biased_input", True)
            if self.positions and shape[1] > self.positions and is_absolute:
                raise InputError(
                    f"This model cannot take input_shape {format_shapes(gear)}: it has positions "
                    f"for {self.positions} tokens. Use {shape[0]}x{self.positions} or shorter."
                )
        return gears

    def samples(self, shapes: Shapes) -> list[Arrays]:
        shape = shapes[name := self.names["input_ids"]]
        limits = self.source.header.index_limits if self.source.header else {}
        words = limits.get(name) or self.source.config.get("vocab_size", 2)
        ids = np.random.default_rng(0).choice(np.setdiff1d(np.arange(words), self.pad_id), shape)
        end = (
            self.source.config.get("eos_token_id")
            if self.source.config.get("is_encoder_decoder")
            else None
        )
        if isinstance(end, int):  # BART's classifier reads the end token, so each row has one
            ids = np.where(
                np.arange(shape[1]) == shape[1] // 2, end, np.where(ids == end, ids + 1, ids)
            )
        positions = np.broadcast_to(np.arange(shape[1]), shape)
        full = {
            "input_ids": ids,
            "attention_mask": ids * 0 + 1,
            "token_type_ids": ids * 0,
            "position_ids": positions,
        }
        real = positions <= shape[1] // 2  # a build that ignores the mask must not pass
        padded = full | {"input_ids": np.where(real, ids, self.pad_id), "attention_mask": real}
        return [{name: one[role] for role, name in self.names.items()} for one in (full, padded)]

    def without_padding(self, sample: Arrays, outputs: Arrays) -> Arrays:
        """Runtimes differ on a padding token that may attend to nothing, as in a sliding window."""
        if (mask := sample.get(self.names.get("attention_mask", ""))) is None:
            return outputs
        length, is_pooled = int(mask.sum(1).max()), self.source.task != "question-answering"
        return {
            name: array[:, :length]
            if array.shape[:2] == mask.shape and array.ndim > 1 + is_pooled
            else array
            for name, array in outputs.items()
        }

    def unpadded_sample(self, shapes: Shapes) -> Arrays | None:
        if "attention_mask" not in self.names or self.ids.fixed(1):
            return None
        padded = self.samples(shapes)[-1]
        length = padded[self.names["attention_mask"]][0].sum()
        return {name: array[:, :length] for name, array in padded.items()}

    def served_shapes(self, shapes: Shapes) -> Shapes:
        if not self.longest or self.ids.fixed(1):
            return shapes
        return {name: (rows, max(length, self.longest)) for name, (rows, length) in shapes.items()}

    def longest_checked(self, shapes: Shapes) -> Shapes | None:
        name = self.names["input_ids"]
        length = min(self.served_shapes(shapes)[name][1], _LONGEST_CHECKED)
        shape = self.ids.fixed(0) or 1, length
        return dict.fromkeys(shapes, shape) if length > shapes[name][1] else None

    def raw_sample(self, shapes: Shapes) -> Any:
        return (self.filler(shapes, reserved=2),)

    def filler(self, shapes: Shapes, reserved: int) -> str:
        return " ".join(["the"] * max(1, shapes[self.names["input_ids"]][1] - reserved))
