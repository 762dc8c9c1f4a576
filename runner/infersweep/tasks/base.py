"""What every task provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from infersweep.backend import Session
from infersweep.errors import InputError
from infersweep.isolation import hiding
from infersweep.manifest import Dataset
from infersweep.shapes import Arrays, Shape, Shapes, format_shape
from infersweep.source import Source


@dataclass(frozen=True)
class Examples:
    inputs: Sequence[Any]
    labels: Sequence[Any] | None
    digest: str
    chance: float = 0
    """The main metric of a random guess."""


@dataclass(frozen=True)
class Prediction:
    answer: Any
    details: dict[str, Any] = field(default_factory=dict)
    length: int | None = None
    """The example's tokens, before any were cut."""
    truncated: bool = False


@dataclass(frozen=True)
class Grades:
    metrics: dict[str, float]
    scores: list[float]
    """The main metric of each example."""


class Task(ABC):
    """Made in the parent, which must stay light, and sent to workers, where it may import more."""

    main_metric: ClassVar[str]

    def __init__(self, source: Source) -> None:
        self.source = source

    @property
    def digest(self) -> str:
        return self.source.digest

    @abstractmethod
    def shapes(self, requested: Shapes) -> Shapes:
        """The shape of every input, or an InputError if the model cannot take those requested."""

    @abstractmethod
    def samples(self, shapes: Shapes) -> list[Arrays]:
        """Valid, seeded inputs. All are checked against the source; the first is timed."""

    def read(self, dataset: Dataset) -> Examples:
        raise InputError(
            "dataset.path needs a checkpoint that classifies texts or images, or answers "
            "questions. Leave it out to time this model and check its outputs."
        )

    def predict(self, examples: Examples, session: Session, shapes: Shapes) -> Iterator[Prediction]:
        raise NotImplementedError

    def grade(self, predictions: Sequence[Prediction], labels: Sequence[Any]) -> Grades:
        raise NotImplementedError

    def load_preprocessor(self, loader: str) -> Any:
        with hiding("torch"):  # it would triple the import time, and it clashes with TVM
            import transformers
        return getattr(transformers, loader).from_pretrained(
            self.source.path, trust_remote_code=self.source.trusted
        )


def one_shape(requested: Shapes, example: Shape, layout: str) -> Shape:
    """For a checkpoint, whose inputs all have the same shape."""
    shapes = set(requested.values()) or {example}
    if len(shapes) > 1 or any(len(shape) != len(example) for shape in shapes):
        given = " and ".join(map(format_shape, sorted(shapes)))
        raise InputError(
            f"This model cannot take input_shape {given}. It takes one shape, {layout}, such as "
            f"input_shape={format_shape(example)}."
        )
    return shapes.pop()
