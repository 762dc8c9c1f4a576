"""The task of a bare ONNX file, which is run on arrays with no pre- or post-processing."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from infersweep.base.digests import digest_files
from infersweep.errors import InputError
from infersweep.manifest import Dataset, Model
from infersweep.model.shapes import as_override
from infersweep.model.source import Source
from infersweep.serving.arrays import Part, rows_of
from infersweep.serving.tensors import (
    Arrays,
    RefusedError,
    Shape,
    Shapes,
    TensorSpec,
    feed_for,
    format_shapes,
    read_arrays,
)
from infersweep.tasks.base import Examples, Grades, Scored, Task
from infersweep.tasks.comparator import losses
from infersweep.tasks.data.tables import selected
from infersweep.tasks.text import role_of

_NAME_A_TASK = "To give it texts or images, set model.task, with model.tokenizer or model.image."
_MAX_TIMED_SAMPLES = 6


class PlainTensors(Task):
    """The data set's first file supplies the default shape, and the inputs that are timed."""

    pipeline = "arrays:Tensors"
    only_arrays = f"This model has no task. {_NAME_A_TASK}"

    @classmethod
    def create(cls, source: Source, model: Model, dataset: Dataset | None) -> Task:
        return cls(source, model, dataset)

    def __init__(self, source: Source, model: Model, dataset: Dataset | None) -> None:
        super().__init__(source, model)
        assert source.header
        if model.labels or model.image.given:
            raise InputError("model.labels and model.image need model.task. Set it too.")
        if not self.inputs:
            raise InputError(f"{source.path} has no inputs, so there is nothing to run it on.")
        self.header = source.header
        # A mask needs no real data: it is generated as all ones, which is the slowest case.
        self.deciding = [n for n in self.header.deciding_inputs if role_of(n) != "attention_mask"]
        files = _files(dataset) if dataset and dataset.path else []
        if not files and model.inputs:
            files = _files(Dataset(path=str(model.inputs)))
        self.real = _spread(files) if self.deciding else files[:1]

    @cached_property
    def outputs(self) -> list[str]:
        return list(self.header.outputs)

    @cached_property
    def _real_digest(self) -> str:
        return digest_files(self.real)

    def options(self) -> dict[str, Any]:
        return {"sample": self._real_digest}

    def doubt(self, shapes: Shapes) -> str:
        if not self.deciding or any(self._real_parts(shapes)):
            return ""
        return (
            f"the values of {' and '.join(self.deciding)} decide how much work the model does, and "
            "they were made up. Give real inputs of this shape, as in dataset.path=FILE.npz."
        )

    def gears(self, requested: Shapes, dynamic_dims: Sequence[Shape] | None = None) -> list[Shapes]:
        if self.real and not requested:  # a fixed batch size splits a longer file into calls
            first = self._shapes(self.real[0]).items()
            requested = {n: (self.inputs[n].fixed(0) or s[0], *s[1:]) if s else s for n, s in first}
        return super().gears(requested, dynamic_dims)

    def samples(self, shapes: Shapes) -> list[Arrays]:
        parts = list(self._real_parts(shapes))
        if parts := _spread(parts) if self.deciding else parts[:1]:
            return [rows_of(_load(file, self.inputs), rows) for file, rows in parts]
        real = _load(self.real[0], self.inputs) if self.real else {}
        random = np.random.default_rng(0)

        def values(name: str, shape: Shape) -> Any:
            if name in real and real[name].size:
                return _resized(real[name], shape)
            return self._generated(name, shape, random)

        return [{name: values(name, shape) for name, shape in shapes.items()}]

    def timed_samples(self, shapes: Shapes) -> list[Arrays]:
        return self.samples(shapes)

    def read(self, dataset: Dataset) -> Examples:
        files = _files(dataset)
        digests = [digest_files([file]) for file in files]
        return Examples([(file, None) for file in files], contents=digests)

    def in_calls(self, examples: Examples, shapes: Shapes) -> Examples:
        calls = [
            ((file, rows), f"{key} {rows}" if rows else key)
            for (file, _), key in zip(examples.inputs, examples.keys, strict=True)
            for rows in (*self._split(file, shapes),) or (None,)
        ]
        inputs, contents = zip(*calls, strict=True)
        return replace(examples, inputs=inputs, contents=contents, notes=self._batch_note(inputs))

    def checked_numbers(self, examples: Examples) -> list[int]:
        return list(range(len(examples.inputs)))

    def checked(self, examples: Examples) -> Examples:
        return examples

    def agreement(self, scored: Scored) -> Grades:
        return Grades.of(agreement=[1 - loss for loss in losses(scored.outputs)])

    def _batch_note(self, parts: Sequence[Part]) -> tuple[str, ...]:
        """Notes that a lone file ran as one batch, in case its rows are separate examples."""
        (file, rows), *others = parts
        shapes = self._shapes(file)
        one_row = {name: (1, *shape[1:]) if shape else () for name, shape in shapes.items()}
        is_free = all(self.inputs[name].takes(shape) for name, shape in one_row.items())
        if others or rows or not (is_free and (split := self._split(file, one_row))):
            return ()
        return (
            f"{file.name} was taken as one call with a batch of {len(split)}. If each row is an "
            f"example of its own, add {as_override(one_row)}",
        )

    def _real_parts(self, shapes: Shapes) -> Iterator[Part]:
        """The calls with these shapes that the user's files provide."""
        for file in self.real:
            if self._shapes(file) == shapes:
                yield file, None
            yield from ((file, rows) for rows in self._split(file, shapes))

    def _split(self, file: Path, shapes: Shapes) -> list[range]:
        """The rows of each call, if the file differs from the shapes only in having more rows."""
        found = self._shapes(file)
        rows, batches = ({shape[0] for shape in side.values() if shape} for side in (found, shapes))
        if len(rows) == len(batches) == 1 and all(found[n][1:] == shapes[n][1:] for n in found):
            (count,), (batch,) = rows, batches
            if count > batch > 0:
                return [range(start, start + batch) for start in range(0, count, batch)]
        for name, shape in found.items():
            if not self.inputs[name].takes(shape):
                raise InputError(
                    f"{file}: The model's input {name} is {self.inputs[name].describe()}, not "
                    f"{format_shapes({name: shape})}."
                )
        return []

    def _shapes(self, file: Path) -> Shapes:
        stat = file.stat()
        return _shapes_in(file, tuple(self.inputs.items()), (stat.st_mtime_ns, stat.st_size))

    def _generated(self, name: str, shape: Shape, random: np.random.Generator) -> Any:
        dtype, role = self.inputs[name].dtype, role_of(name)
        if dtype == "object":
            raise InputError(f"The input {name} takes strings. Give real ones: dataset.path=X.npz")
        if role == "attention_mask":
            return np.ones(shape)
        if "float" in dtype:
            return np.asarray(random.standard_normal(shape, np.float32))
        if role == "token_type_ids":
            return np.zeros(shape, np.int64)
        if not shape:  # a scalar may be a count or a divisor, so avoid 0
            return np.ones(shape, np.int64)
        rows = self.header.index_limits.get(name, 256 if dtype == "uint8" else 2)
        return np.asarray(random.integers(0, rows, shape))


def _load(file: Path, inputs: dict[str, TensorSpec]) -> Arrays:
    """The file's arrays in the model's dtypes. Their shapes are not checked."""
    try:
        arrays = read_arrays(file)
    except RefusedError as error:
        raise InputError(str(error)) from None
    try:
        return feed_for({name: TensorSpec(spec.dtype) for name, spec in inputs.items()}, arrays)
    except RefusedError as error:
        raise InputError(f"{file}: {error}") from None


@cache
def _shapes_in(file: Path, inputs: tuple[tuple[str, TensorSpec], ...], _version: object) -> Shapes:
    return {name: array.shape for name, array in _load(file, dict(inputs)).items()}


def _resized(array: Any, shape: Shape) -> Any:
    """Repeats or truncates the array along each axis."""
    for axis, size in enumerate(shape):
        array = array.take(range(size), axis, mode="wrap")
    return array


def _spread(items: list[Any]) -> list[Any]:
    """At most _MAX_TIMED_SAMPLES items, evenly spaced."""
    return items[:: -(-len(items) // _MAX_TIMED_SAMPLES) or 1]


def _files(dataset: Dataset) -> list[Path]:
    path = Path(dataset.path or "")
    found = sorted(path.rglob("[!.]*.npz")) if path.is_dir() else [path] * (path.suffix == ".npz")
    if not found:
        raise InputError(
            f"This model has no task, so its data must be an .npz file or a folder of them, which "
            f"{path} is not. {_NAME_A_TASK}"
        )
    if not found[0].exists():
        raise InputError(f"There is no file or folder {path}.")
    return selected(found, dataset)
