"""What every task provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

from infersweep import shapes as shaping
from infersweep.digests import digest, digest_files
from infersweep.errors import InputError
from infersweep.manifest import Dataset, Model
from infersweep.serving.pipeline import ANY_SIZE, Outputs, Pipeline, Prediction, Setup
from infersweep.serving.tensors import Arrays, Shape, Shapes, TensorSpec
from infersweep.source import Source, descriptions
from infersweep.tasks.distances import explained_variance
from infersweep.workers import Imported


@dataclass(frozen=True)
class Examples:
    inputs: Sequence[Any]
    labels: Sequence[Any] | None = None
    contents: Sequence[Any] | None = None
    """What tells one example from another, if that is not the input: the hash of its file."""
    chance: float = 0
    """The main metric of a random guess."""
    notes: tuple[str, ...] = ()

    @property
    def keys(self) -> Sequence[Any]:
        return self.contents or self.inputs

    @cached_property
    def digest(self) -> str:
        return digest([self.keys, self.labels])

    def without(self, other: Self) -> Self:
        def content(key: Any) -> Any:  # a question also carries a setting
            return tuple(x for x in key if isinstance(x, str)) if isinstance(key, tuple) else key

        taken = set(map(content, other.keys))
        pairs = zip(self.inputs, self.keys, strict=True)
        kept = [(one, key) for one, key in pairs if content(key) not in taken]
        return replace(
            self, inputs=[a for a, _ in kept], contents=[b for _, b in kept], labels=None
        )


@dataclass(frozen=True)
class Grades:
    metrics: dict[str, float]
    scores: list[float]
    """Each example's part in the main metric, which is their mean."""


class Task(ABC):
    """Made in the parent, which must stay light. Its pipeline runs in the workers."""

    pipeline: str
    """`module:Class` in infersweep.serving."""
    main_metric: ClassVar[str]
    libraries: tuple[str, ...] = ()
    """What its pipeline needs besides NumPy."""
    usual_shape: Shape = ()
    """For the dynamic axes that input_shape leaves out."""
    pads_rows = False
    trains = False
    """Whether its sessions learn: each call takes a labelled batch, and gives a `loss`."""
    tolerance = 1e-3
    """How far a lossless variant's output may be off, as a share of its largest magnitude."""
    only_arrays = ""
    """Why it cannot take texts or images, if it cannot."""

    def __init__(self, source: Source, model: Model) -> None:
        self.source, self.model = source, model
        self.inputs: dict[str, TensorSpec] = dict(source.header.inputs) if source.header else {}
        self.names: dict[str, str] = {}
        """The model's name for each array that the pipeline makes."""

    @cached_property
    def digest(self) -> str:
        preprocessor = digest_files(descriptions(self.source.described_in, self.source.trusted))
        return digest([self.source, self.pipeline, self.options(), preprocessor])

    def options(self) -> dict[str, Any]:
        """For its pipeline."""
        return {"trusted": self.source.trusted}

    def gears(self, requested: Shapes, dynamic_dims: Sequence[Shape] | None = None) -> list[Shapes]:
        """The shape of every input, or an InputError if the model cannot take those requested."""
        return shaping.gears(self.inputs, requested, self.usual_shape, dynamic_dims)

    def setup(self, shapes: Shapes, gears: Sequence[Shapes], batch: int | None = None) -> Setup:
        """`gears` are the shapes of a fixed artifact. Without any, the source's own axes count."""
        name, spec = next(iter(self.inputs.items()))
        declared = tuple(spec.fixed(axis) or ANY_SIZE for axis in range(len(shapes[name])))
        served = [gear[name] for gear in gears] or [declared]
        limit = list(shapes[name])
        if batch and limit:
            limit[0] = max(gear[0] for gear in served) or batch
        return Setup(limit, served, self.names, self.options())

    @property
    def imported_pipeline(self) -> Imported:
        # Transformers would import torch, which triples the time and clashes with TVM.
        return Imported(f"infersweep.serving.{self.pipeline}", without="torch")

    def open(self, pipeline: type[Pipeline], setup: Setup) -> Pipeline:
        return pipeline(self.source.described_in or self.source.path, setup)

    def checkpoint_inputs(self) -> dict[str, TensorSpec]:
        return self.inputs

    def checkpoint_outputs(self) -> dict[str, TensorSpec]:
        raise NotImplementedError

    def require_pipeline(self) -> None:
        if self.only_arrays:
            raise InputError(self.only_arrays)

    @abstractmethod
    def samples(self, shapes: Shapes) -> list[Arrays]:
        """Valid, seeded inputs. All are checked against the source; the first is timed."""

    @abstractmethod
    def raw_sample(self, shapes: Shapes) -> Any:
        """An example that fills the shape, to time the pipeline on when there are no real ones."""

    @abstractmethod
    def read(self, dataset: Dataset) -> Examples: ...

    def grade(self, predictions: Sequence[Prediction], labels: Sequence[Any]) -> Grades:
        raise NotImplementedError

    def agreement(self, answer: Any, baseline: Any) -> float:
        return float(answer == baseline)

    def drift(self, ours: Outputs, exact: Outputs) -> float:
        """How far one call's outputs have moved: the share of their variance that is lost."""
        pairs = zip(ours, exact, strict=True)
        return max(1 - explained_variance(mine, theirs) for mine, theirs in pairs)

    def expected_loss(self, ours: Outputs, exact: Outputs) -> float:
        """The share of the main metric that outputs which move so far are likely to cost."""
        return self.drift(ours, exact)

    def input_text(self, example: Any) -> str:
        if isinstance(example, tuple):
            return " | ".join(part for part in example if isinstance(part, str))
        return example.name if isinstance(example, Path) else "an image in the data set"

    def answer_text(self, answer: Any, example: Any) -> str | None:
        """Of an answer or a label. None where a person could not read it."""
        return None
