"""A model that is known only by its tensors: a bare ONNX file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from infersweep.digests import digest_files
from infersweep.errors import InputError
from infersweep.manifest import Dataset, Model
from infersweep.serving.tensors import Arrays, RefusedError, Shape, Shapes, feed_for, read_arrays
from infersweep.source import Source
from infersweep.tasks.base import Examples, Task
from infersweep.tasks.tables import selected
from infersweep.tasks.text import role_of

_NAME_A_TASK = "To give it texts or images, set model.task, with model.tokenizer or model.image."


class Tensors(Task):
    """The data set's first file supplies the inputs that are checked and timed."""

    pipeline = "arrays:Tensors"
    only_arrays = f"This model has no task. {_NAME_A_TASK}"

    def __init__(self, source: Source, model: Model, dataset: Dataset | None) -> None:
        super().__init__(source, model)
        if model.labels or model.image.given:
            raise InputError("model.labels and model.image need model.task. Set it too.")
        if not self.inputs:
            raise InputError(f"{source.path} has no inputs, so there is nothing to run it on.")
        self.real = _files(dataset)[0] if dataset and dataset.path else None

    def options(self) -> dict[str, Any]:
        return {"sample": digest_files([self.real]) if self.real else None}

    def gears(self, requested: Shapes, dynamic_dims: Sequence[Shape] | None = None) -> list[Shapes]:
        real = self._load(self.real) if self.real and not requested else {}
        return super().gears(requested or {n: a.shape for n, a in real.items()}, dynamic_dims)

    def samples(self, shapes: Shapes) -> list[Arrays]:
        real = self._load(self.real) if self.real else {}
        # At another shape than its own, a real array is repeated or cut along each axis.
        for name, array in real.items():
            for axis, size in enumerate(shapes[name]):
                real[name] = real[name].take(np.arange(size) % array.shape[axis], axis)
        random = np.random.default_rng(0)
        return [real or {name: self._generated(name, shapes[name], random) for name in shapes}]

    def raw_sample(self, shapes: Shapes) -> Any:
        raise NotImplementedError

    def read(self, dataset: Dataset) -> Examples:
        files = _files(dataset)
        for file in files:
            self._load(file)
        return Examples(files, contents=[digest_files([file]) for file in files])

    def agreement(self, answer: Any, baseline: Any) -> float:
        """Of the output that agrees least."""
        return round(1 - self.drift(*([*map(np.array, one)] for one in (answer, baseline))), 6)

    def _generated(self, name: str, shape: Shape, random: np.random.Generator) -> Any:
        dtype, role = self.inputs[name].dtype, role_of(name)
        assert self.source.header
        if dtype == "object":
            raise InputError(f"The input {name} takes strings. Give real ones: dataset.path=X.npz")
        if role == "attention_mask":
            return np.ones(shape)
        if "float" in dtype:
            return np.asarray(random.standard_normal(shape, np.float32))
        if role == "token_type_ids":
            return np.zeros(shape, np.int64)
        if not shape:  # a count or a divisor
            return np.ones(shape, np.int64)
        rows = self.source.header.index_limits.get(name, 256 if dtype == "uint8" else 2)
        return np.asarray(random.integers(0, rows, shape))

    def _load(self, file: Path) -> Arrays:
        try:
            return feed_for(self.inputs, read_arrays(file))
        except RefusedError as error:
            raise InputError(f"{file}: {error}") from None


def _files(dataset: Dataset) -> list[Path]:
    path = Path(dataset.path or "")
    found = sorted(path.rglob("[!.]*.npz")) if path.is_dir() else [path] * (path.suffix == ".npz")
    if not found:
        raise InputError(
            f"This model has no task, so its data must be an .npz file or a folder of them, which "
            f"{path} is not. {_NAME_A_TASK}"
        )
    return selected(found, dataset)
