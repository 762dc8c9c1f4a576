"""The interface that every task implements, and the records that it exchanges."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from statistics import fmean
from typing import Any, ClassVar, Self

from infersweep.base.digests import digest, digest_files
from infersweep.errors import InputError, listing
from infersweep.manifest import Dataset, Model
from infersweep.model import shapes as shaping
from infersweep.model.source import Source, descriptions
from infersweep.serving.pipeline import ANY_SIZE, Outputs, Pipeline, Prediction, Setup
from infersweep.serving.tensors import Arrays, Shape, Shapes, TensorSpec
from infersweep.tasks.comparator import OutputPairs, losses
from infersweep.workers.pool import Import

_CHECKED_EXAMPLES = 12


@dataclass(frozen=True)
class Examples:
    inputs: Sequence[Any]
    labels: Sequence[Any] | None = None
    contents: Sequence[Any] | None = None
    """Each example's identity, where the input is not enough: the hash of an image file, say."""
    notes: tuple[str, ...] = ()
    layout: Any = None
    """How inputs belong together, where several make one answer. See `Task.answers`."""

    @property
    def keys(self) -> Sequence[Any]:
        return self.contents or self.inputs

    @cached_property
    def digest(self) -> str:
        return digest([self.keys, self.labels, *[self.layout] * bool(self.layout)])

    def without(self, other: Self) -> Self:
        """The examples that are not in `other`, with no labels."""

        def content(key: Any) -> Any:  # drops the may_abstain flag of a question
            return tuple(x for x in key if isinstance(x, str)) if isinstance(key, tuple) else key

        taken = set(map(content, other.keys))
        pairs = zip(self.inputs, self.keys, strict=True)
        kept = [(one, key) for one, key in pairs if content(key) not in taken]
        inputs, keys = [one for one, _ in kept], [key for _, key in kept]
        return replace(self, inputs=inputs, contents=keys, labels=None, layout=None)


@dataclass(frozen=True)
class Grades:
    metrics: dict[str, float]
    scores: dict[str, list[float]]
    """For each metric that a variant must keep, one score per example. The metric is their mean."""
    chance: float = 0
    """The main metric's expected value if the answers were unrelated to the labels."""
    variance: float | None = None
    """The variance of one example's score at chance. None means chance * (1 - chance)."""
    resampled: dict[str, list[float]] = field(default_factory=dict)
    """For a metric to keep that is no mean: its value on resamples that all jobs draw alike."""

    @classmethod
    def of(cls, **scores: list[float]) -> Self:
        return cls({name: fmean(values) for name, values in scores.items()}, scores)


@dataclass(frozen=True)
class Scored:
    """A job's answers beside its baseline's."""

    answers: Sequence[Any]
    baseline: Sequence[Any]
    outputs: OutputPairs
    """The raw outputs for the examples that `Task.checked_numbers` chose."""
    details: Sequence[dict[str, Any]] = ()
    """The details of each of the baseline's predictions."""


class Task(ABC):
    """Created in the main process, so it avoids heavy imports. Its pipeline runs in workers."""

    pipeline: str
    """The pipeline's `module:Class` in infersweep.serving."""
    main_metric: ClassVar[str]
    libraries: tuple[str, ...] = ()
    """The packages that the pipeline needs besides NumPy."""
    usual_shape: Shape = ()
    """Default sizes for the dynamic axes that input_shape leaves out."""
    pads_rows = False
    new_head_classes = 0
    """The class count of the new classifier that a checkpoint gets for training. 0 if none."""
    tolerance = 1e-3
    """The relative error that a lossless variant's outputs may have. See `comparator`."""
    output_names: ClassVar[Sequence[Sequence[str]]] = ()
    """For each output that the pipeline reads, regexes for its name, the likeliest first."""
    only_arrays = ""
    """Why the model takes only arrays, and no texts or images. Empty if it takes them."""

    def __init__(self, source: Source, model: Model) -> None:
        self.source, self.model = source, model
        self.inputs: dict[str, TensorSpec] = dict(source.header.inputs) if source.header else {}
        self.names: dict[str, str] = {}
        """The model's name for each array that the pipeline makes."""

    @classmethod
    def create(cls, source: Source, model: Model, dataset: Dataset | None) -> "Task":
        """A task overrides this to look at the data, or to choose a subclass."""
        return cls(source, model)

    @cached_property
    def digest(self) -> str:
        preprocessor = digest_files(self.pipeline_files().values())
        return digest([self.source, self.pipeline, self.options(), preprocessor])

    def pipeline_files(self) -> dict[str, Path]:
        """The files that the pipeline reads, by their paths in its folder."""
        files = descriptions(self.source.described_in, self.source.trusted)
        return {file.name: file for file in files}

    @cached_property
    def outputs(self) -> list[str]:
        """The outputs that the pipeline reads: matched by name, or else taken in order."""
        if not self.source.header:
            return list(self.checkpoint_outputs())
        floats = [n for n, spec in self.source.header.outputs.items() if "float" in spec.dtype]
        if len(floats) < len(self.output_names):
            raise InputError(
                f"{self.source.task} reads {len(self.output_names)} output(s) of scores, and the "
                f"model has {len(floats)}. To run it on plain tensors, set model.task=tensors."
            )
        named = [
            next((n for pattern in patterns for n in floats if re.search(pattern, n.lower())), None)
            for patterns in self.output_names
        ]
        others = (name for name in floats if name not in named)
        return [name or next(others) for name in named]

    @property
    def required_outputs(self) -> list[str] | None:
        """The outputs that every artifact must give. None means all of the source's outputs."""
        # Exporting a checkpoint to ONNX drops the outputs that the task does not read.
        return None if self.source.header else self.outputs

    def notes(self) -> Iterator[str]:
        """Notes for the summary on how the model's outputs are read."""
        if not (header := self.source.header):
            return
        if unread := [name for name in header.outputs if name not in self.outputs]:
            yield (
                f"Answers are read from the output {' and '.join(self.outputs)}. The other outputs "
                f"are returned only when the input is arrays: {listing(unread, 4)}."
            )
        for name, kind in header.other_outputs.items():
            yield (
                f"The output {name} is returned as a table, with a column for each class."
                if name in header.outputs
                else f"The output {name} is a {kind}, and is neither checked nor returned."
            )
        if header.reduced_precision:
            yield f"The file is already {header.reduced_precision}, so any variant of it is lossy."

    def doubt(self, shapes: Shapes) -> str:
        """Why a time measured at these shapes cannot support a recommendation. Empty if it can."""
        return ""

    def options(self) -> dict[str, Any]:
        """The pipeline's options. They are saved in exports, so they must be JSON values."""
        return {"trusted": self.source.trusted}

    def gears(self, requested: Shapes, dynamic_dims: Sequence[Shape] | None = None) -> list[Shapes]:
        """The input shapes of each gear. Raises InputError if the model cannot take them."""
        if not (requested or self.usual_shape) and self.source.header:
            requested = self.source.header.example_shapes
        return shaping.gears(self.inputs, requested, self.usual_shape, dynamic_dims)

    @property
    def longest_shape(self) -> Shape | None:
        """For a task whose length is taken from the data: the largest shape that it may get."""
        return None

    def setup(self, shapes: Shapes, gears: Sequence[Shapes], batch: int | None = None) -> Setup:
        """The pipeline's settings. `gears` lists a static artifact's shapes, else it is empty."""
        name, spec = next(iter(self.inputs.items()))
        declared = tuple(spec.fixed(axis) or ANY_SIZE for axis in range(len(shapes[name])))
        served = [gear[name] for gear in gears] or [declared]
        limit = list(shapes[name])
        if batch and limit:
            limit[0] = max(gear[0] for gear in served) or batch
        return Setup(limit, served, self.names, self.options(), self.outputs)

    @property
    def pipeline_import(self) -> Import:
        # Transformers would import torch, which triples the time and clashes with TVM.
        return Import(f"infersweep.serving.{self.pipeline}", without="torch")

    def open(self, setup: Setup) -> Pipeline:
        """Creates the pipeline. Call it in a worker, since it may import Transformers."""
        kind: type[Pipeline] = resolve_name(self.pipeline_import.module)
        return kind(self.source.described_in or self.source.path, setup)

    def traced_shape(self, shapes: Shapes) -> Shape:
        """The first input's shape when a checkpoint is exported. A trace fixes any size of 1."""
        return 2, *next(iter(shapes.values()))[1:]

    def checkpoint_inputs(self) -> dict[str, TensorSpec]:
        return self.inputs

    def checkpoint_outputs(self) -> dict[str, TensorSpec]:
        raise NotImplementedError

    def require_pipeline(self) -> None:
        if self.only_arrays:
            raise InputError(self.only_arrays)

    @abstractmethod
    def samples(self, shapes: Shapes) -> list[Arrays]:
        """Valid, reproducible inputs, on which a variant's outputs are checked."""

    def timed_samples(self, shapes: Shapes) -> list[Arrays]:
        return self.samples(shapes)[:1]

    def without_padding(self, sample: Arrays, outputs: Arrays) -> Arrays:
        """A sample's outputs, without the parts that belong to padding and are never read."""
        return outputs

    def unpadded_sample(self, shapes: Shapes) -> Arrays | None:
        """The last sample without its padding, if the source model can run it that way."""
        return None

    def served_shapes(self, shapes: Shapes) -> Shapes:
        """The largest shapes that a dynamic artifact serves after it was timed at `shapes`."""
        return shapes

    def longest_checked(self, shapes: Shapes) -> Shapes | None:
        """A larger shape at which to check a dynamic artifact too, if it serves one."""
        return None

    def in_calls(self, examples: Examples, shapes: Shapes) -> Examples:
        """The examples, regrouped into the calls that a job with these shapes makes."""
        return examples

    def checked_numbers(self, examples: Examples) -> list[int]:
        """The examples to check against the source: the two longest, and a spread of lengths."""
        sizes = [len(self.input_text(example)) for example in examples.inputs]
        by_size = sorted(range(len(sizes)), key=sizes.__getitem__)
        if len(by_size) <= _CHECKED_EXAMPLES:
            return sorted(by_size)
        steps = range(_CHECKED_EXAMPLES - 2)
        spread = (by_size[step * (len(by_size) - 2) // len(steps)] for step in steps)
        return sorted({*spread, *by_size[-2:]})

    def checked(self, examples: Examples) -> Examples:
        numbers = self.checked_numbers(examples)
        inputs, keys = ([side[n] for n in numbers] for side in (examples.inputs, examples.keys))
        return Examples(inputs, contents=keys)

    def raw_sample(self, shapes: Shapes) -> Any:
        """An example that fills the shape, to time the pipeline on when there are no real ones."""
        raise NotImplementedError

    @abstractmethod
    def read(self, dataset: Dataset) -> Examples: ...

    def answers(self, predictions: Iterator[Prediction], examples: Examples) -> list[Prediction]:
        """What is graded. A search, say, turns each text's embedding into each query's ranking."""
        return list(predictions)

    def questions(self, examples: Examples) -> Sequence[Any]:
        """What each of `answers` is the answer to."""
        return examples.inputs

    def grade(self, predictions: Sequence[Prediction], labels: Sequence[Any]) -> Grades:
        raise NotImplementedError

    def agreement(self, scored: Scored) -> Grades:
        pairs = zip(scored.answers, scored.baseline, strict=True)
        return Grades.of(agreement=[float(answer == baseline) for answer, baseline in pairs])

    def drift(self, calls: Sequence[tuple[Arrays, Arrays]]) -> float:
        """How far the outputs that the task reads are from the reference, from 0 to 1."""
        read = [(actual, {name: exact[name] for name in self.outputs}) for actual, exact in calls]
        return fmean(losses(read))

    def expected_loss(self, calls: Sequence[tuple[Arrays, Arrays]]) -> float:
        """Estimates the share of the main metric that these output errors will cost."""
        return self.drift(calls)

    def read_outputs(self, calls: OutputPairs) -> Iterator[tuple[Outputs, Outputs]]:
        for actual, exact in calls:
            yield [actual[name] for name in self.outputs], [exact[name] for name in self.outputs]

    def input_text(self, example: Any) -> str:
        if isinstance(example, tuple):
            return " | ".join(part for part in example if isinstance(part, str))
        if isinstance(example, Path):
            return str(Path(*example.parts[-2:]))
        return "an image in the data set"

    def differ(self, answer: Any, other: Any) -> bool:
        """Whether a person would call these two different answers."""
        return bool(answer != other)

    def answer_text(self, answer: Any, example: Any) -> str | None:
        """An answer or a label as readable text. None if it has no such form, as an embedding."""
        return None
