"""A model that is known only by its tensors: a bare ONNX file."""

import numpy as np

from infersweep.errors import InputError, suggest
from infersweep.shapes import UNNAMED, Arrays, Shapes, TensorSpec, format_shape
from infersweep.tasks.base import Task


class Tensors(Task):
    def shapes(self, requested: Shapes) -> Shapes:
        inputs = self.source.inputs
        for name in requested.keys() - inputs.keys() - {UNNAMED}:
            raise InputError(f"input_shape: the model has no input {name}. {suggest(name, inputs)}")
        shapes = {}
        for name, spec in inputs.items():
            own = _fixed_shape(spec)
            # An unnamed shape is for the inputs that need one, or else for all.
            all_fixed = all(_fixed_shape(other) is not None for other in inputs.values())
            unnamed = requested.get(UNNAMED) if own is None or all_fixed else None
            shape = requested.get(name, unnamed or own)
            if shape is None or not spec.takes(shape):
                problem = (
                    "has dynamic axes" if shape is None else f"cannot be {format_shape(shape)}"
                )
                raise InputError(f"The model's input {name} {problem}. {self._advice()}")
            shapes[name] = shape
        return shapes

    def samples(self, shapes: Shapes) -> list[Arrays]:
        random = np.random.default_rng(0)
        sample: Arrays = {}
        for name, shape in shapes.items():
            if "mask" in name.lower():
                sample[name] = np.ones(shape, np.int64)
            elif "float" in self.source.inputs[name].dtype:
                sample[name] = np.asarray(random.standard_normal(shape))
            elif self.source.inputs[name].dtype == "uint8":
                sample[name] = np.asarray(random.integers(0, 256, shape))
            elif "type" in name.lower() or "segment" in name.lower():
                sample[name] = np.zeros(shape, np.int64)
            else:  # likely indices, and every table has two rows
                sample[name] = np.asarray(random.integers(0, 2, shape))
        return [sample]

    def _advice(self) -> str:
        inputs = self.source.inputs.items()
        declared = "; ".join(
            f"{name} [{'any shape' if spec.dims is None else ', '.join(map(str, spec.dims))}]"
            for name, spec in inputs
        )
        example = ";".join(f"{name}:{format_shape(_example(spec))}" for name, spec in inputs)
        return f"It takes {declared}. Give a size for each axis: \"input_shape='{example}'\""


def _fixed_shape(spec: TensorSpec) -> tuple[int, ...] | None:
    return _example(spec) if _example(spec) == spec.dims else None


def _example(spec: TensorSpec) -> tuple[int, ...]:
    rank = 2 if spec.dims is None else len(spec.dims)
    usual = (1, 3, 224, 224) if rank == 4 else (1, *[128] * rank)
    return tuple(spec.fixed(axis) or usual[axis] for axis in range(rank))
