"""What every task provides."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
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
    """What tells one example from another, if that is not the input: the hash of its file."""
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
        inputs, keys = [one for one, _ in kept], [key for _, key in kept]
        return replace(self, inputs=inputs, contents=keys, labels=None)


@dataclass(frozen=True)
class Grades:
    metrics: dict[str, float]
    scores: dict[str, list[float]]
    """For each metric that a variant must keep: the examples' parts in it, which is their mean."""
    chance: float = 0
    """The main metric that these answers would get by luck alone."""
    variance: float | None = None
    """Of that, for one example. By default it is a coin's."""

    @classmethod
    def of(cls, **scores: list[float]) -> Self:
        return cls({name: fmean(own) for name, own in scores.items()}, scores)


@dataclass(frozen=True)
class Scored:
    """A job's answers beside its baseline's."""

    answers: Sequence[Any]
    baseline: Sequence[Any]
    outputs: OutputPairs
    """For the examples that the task has checked."""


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
    new_head_classes = 0
    """If a checkpoint needs a new classifier before it can be trained, how many classes it gets."""
    tolerance = 1e-3
    """How far a lossless variant's output may be off, as a share of each part's magnitude."""
    output_names: ClassVar[Sequence[Sequence[str]]] = ()
    """For each output that its pipeline reads, patterns for the name, the likeliest first."""
    only_arrays = ""
    """Why it cannot take texts or images, if it cannot."""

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
        preprocessor = digest_files(descriptions(self.source.described_in, self.source.trusted))
        return digest([self.source, self.pipeline, self.options(), preprocessor])

    @cached_property
    def outputs(self) -> list[str]:
        """The names of the outputs that its pipeline reads. With no telling name, order counts."""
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
        """Those that every artifact must give, unless that is all that the source gives."""
        return None if self.source.header else self.outputs  # an export drops a checkpoint's others

    def notes(self) -> Iterator[str]:
        """What the summary must say of how the model is read."""
        if not (header := self.source.header):
            return
        if unread := [name for name in header.outputs if name not in self.outputs]:
            yield (
                f"Answers are read from the output {' and '.join(self.outputs)}. Only arrays as "
                f"input return the others: {listing(unread, 4)}."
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
        """Why a time measured at these shapes supports no recommendation, if it does not."""
        return ""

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
        return Setup(limit, served, self.names, self.options(), self.outputs)

    @property
    def pipeline_import(self) -> Import:
        # Transformers would import torch, which triples the time and clashes with TVM.
        return Import(f"infersweep.serving.{self.pipeline}", without="torch")

    def open(self, setup: Setup) -> Pipeline:
        """Makes its pipeline, in a worker."""
        kind: type[Pipeline] = resolve_name(self.pipeline_import.module)
        return kind(self.source.described_in or self.source.path, setup)

    def checkpoint_inputs(self) -> dict[str, TensorSpec]:
        return self.inputs

    def checkpoint_outputs(self) -> dict[str, TensorSpec]:
        raise NotImplementedError

    def require_pipeline(self) -> None:
        if self.only_arrays:
            raise InputError(self.only_arrays)

    @abstractmethod
    def samples(self, shapes: Shapes) -> list[Arrays]:
        """Valid, seeded inputs. All are checked against the source."""

    def timed_samples(self, shapes: Shapes) -> list[Arrays]:
        return self.samples(shapes)[:1]

    def unpadded_sample(self, shapes: Shapes) -> Arrays | None:
        """The last of the samples without its padding, if it has some that the source can shed."""
        return None

    def served_shapes(self, shapes: Shapes) -> Shapes:
        """The most that a shipped artifact with dynamic axes takes, if it was timed at these."""
        return shapes

    def longest_checked(self, shapes: Shapes) -> Shapes | None:
        """A larger shape to check such an artifact at, if it serves one."""
        return None

    def in_calls(self, examples: Examples, shapes: Shapes) -> Examples:
        """The examples as a job of these shapes runs them."""
        return examples

    def checked_numbers(self, examples: Examples) -> list[int]:
        """The examples whose outputs are held to the source's: the extremes, and an even spread."""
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

    def grade(self, predictions: Sequence[Prediction], labels: Sequence[Any]) -> Grades:
        raise NotImplementedError

    def agreement(self, scored: Scored) -> Grades:
        pairs = zip(scored.answers, scored.baseline, strict=True)
        return Grades.of(agreement=[float(mine == theirs) for mine, theirs in pairs])

    def drift(self, calls: Sequence[tuple[Arrays, Arrays]]) -> float:
        """How far the outputs that it reads have moved from the exact ones, from 0 to 1."""
        return fmean(losses([(ours, {n: exact[n] for n in self.outputs}) for ours, exact in calls]))

    def expected_loss(self, calls: Sequence[tuple[Arrays, Arrays]]) -> float:
        """The share of the main metric that outputs which move so far are likely to cost."""
        return self.drift(calls)

    def read_outputs(self, calls: OutputPairs) -> Iterator[tuple[Outputs, Outputs]]:
        for ours, exact in calls:
            yield [ours[name] for name in self.outputs], [exact[name] for name in self.outputs]

    def input_text(self, example: Any) -> str:
        if isinstance(example, tuple):
            return " | ".join(part for part in example if isinstance(part, str))
        if isinstance(example, Path):
            return str(Path(*example.parts[-2:]))
        return "an image in the data set"

    def answer_text(self, answer: Any, example: Any) -> str | None:
        """Of an answer or a label. None where a person could not read it."""
        return None
