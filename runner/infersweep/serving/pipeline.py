"""From examples to predictions: encode, fit to the artifact's sizes, run, decode."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .tensors import Arrays, RefusedError, Session, feed_for, format_shape

ANY_SIZE = 0


@dataclass(frozen=True)
class Setup:
    shape: Sequence[int]
    """The largest shape of the first input in one call."""
    gears: Sequence[Sequence[int]]
    """The shapes that the artifact takes. A dynamic axis is ANY_SIZE."""
    names: Mapping[str, str]
    """The model's name for each array that the pipeline makes."""
    options: Mapping[str, Any]
    outputs: Sequence[str] = ()
    """The names of the outputs that the pipeline reads. With none, it gets all, in order."""


@dataclass(frozen=True)
class Row:
    """One entry of a batch. A long example may have several."""

    arrays: Arrays
    context: Any = None
    """What decoding needs to know."""


Outputs = list[NDArray[Any]]
"""The model's outputs for one row, in the order of `Setup.outputs`."""


@dataclass(frozen=True)
class Prediction:
    answer: Any
    details: dict[str, Any] = field(default_factory=dict)
    length: int | None = None
    """The example's length in tokens, before truncation."""
    truncated: bool = False


class Pipeline(ABC):
    padding: Mapping[str, int] | None = None
    """Each array's padding value, by default 0. None if rows may not be padded on the right."""

    def __init__(self, folder: Path, setup: Setup) -> None:
        """`folder` holds the tokenizer or the image processor."""
        self.folder, self.setup, self.options = folder, setup, setup.options
        self._encoding = threading.Lock()  # threads share the tokenizer's truncation setting

    @property
    def reads_texts(self) -> bool:
        return "input_ids" in self.setup.names

    @abstractmethod
    def encode(self, example: Any) -> list[Row]: ...

    @abstractmethod
    def decode(self, rows: Sequence[tuple[Row, Outputs]]) -> Prediction: ...

    def present(self, prediction: Prediction) -> Any:
        """The prediction in the form that `Predictor` returns to the user."""
        return prediction.answer

    def example(self, value: Any, context: str | None) -> Any:
        """Makes an example from the arguments that the user gave to `Predictor`."""
        return value

    def with_role(self, example: Any, role: str) -> Any:
        """The example as a search's query or document, which may have prompts of their own."""
        raise RefusedError("Only a model that embeds texts takes a role.")

    def predict(self, session: Session, examples: Iterable[Any]) -> Iterator[Prediction]:
        return map(self.decode, self.run(session, examples))

    def run(self, session: Session, examples: Iterable[Any]) -> Iterator[list[tuple[Row, Outputs]]]:
        """Each example's rows, with their outputs."""

        def answered() -> Iterator[tuple[int, Row, Outputs]]:
            for rows, arrays in self.batches(examples):
                outputs = self.picked(session.run(feed_for(session.inputs, arrays)))
                batch = len(next(iter(arrays.values())))
                for index, (number, row) in enumerate(rows):  # skips the rows that fill the batch
                    yield number, row, [_entry(output, index, batch) for output in outputs]

        for _, group in groupby(answered(), lambda entry: entry[0]):
            yield [(row, outputs) for _, row, outputs in group]

    def picked(self, outputs: Arrays) -> Outputs:
        return [outputs[name] for name in self.setup.outputs or outputs]

    def batches(self, examples: Iterable[Any]) -> Iterator[tuple[list[tuple[int, Row]], Arrays]]:
        """Rows with their examples' numbers, and the model's inputs for them."""

        def encoded(example: Any) -> list[Row]:
            with self._encoding if self.reads_texts else nullcontext():
                return self.encode(example)

        rows = ((n, row) for n, example in enumerate(examples) for row in encoded(example))
        while real := list(islice(rows, self.setup.shape[0])):
            yield real, self._stacked([row.arrays for _, row in real])

    def _stacked(self, rows: list[Arrays]) -> Arrays:
        shapes = {next(iter(row.values())).shape for row in rows}
        if len(shapes) > 1 and self.padding is None:
            raise RefusedError("The model has no mask, so a batch needs texts of equal length.")
        count, *shape = self._smallest_gear((len(rows), *max(shapes)))
        rows = rows + rows[-1:] * (count - len(rows))
        batch = {}
        for role, name in self.setup.names.items():
            filler = (self.padding or {}).get(role, 0)
            batch[name] = np.full((count, *shape), filler, rows[0][role].dtype)
            for place, row in zip(batch[name], rows, strict=True):
                place[: len(row[role])] = row[role]
        return batch

    def _smallest_gear(self, needed: tuple[int, ...]) -> tuple[int, ...]:
        padded = 1 if self.padding is None else 2  # how many axes may grow
        fitting = []
        for gear in self.setup.gears:
            shape = tuple(size or need for size, need in zip(gear, needed, strict=True))
            if shape[padded:] == needed[padded:] and all(map(int.__ge__, shape, needed)):
                fitting.append(shape)
        if not fitting:
            served = ", ".join(map(format_shape, self.setup.gears))
            raise RefusedError(f"This artifact serves {served}, not {format_shape(needed)}.")
        return min(fitting, key=math.prod)


def _entry(output: NDArray[Any], index: int, batch: int) -> NDArray[Any]:
    if output.shape[:1] == (batch,):
        return np.asarray(output[index])
    if batch > 1:
        raise RefusedError(f"An output is {format_shape(output.shape)} for a batch of {batch}.")
    return output  # the model squeezed its batch away
