"""Runs an ONNX file."""

from pathlib import Path

import onnxruntime

from infersweep.shapes import Arrays, TensorSpec
from infersweep_onnx import MODEL

_NUMPY_TYPES = {"float": "float32", "double": "float64"}


class OnnxRuntimeSession:
    def __init__(self, folder: Path, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = onnxruntime.InferenceSession(
            folder / MODEL, options, ["CPUExecutionProvider"]
        )
        self.outputs = [o.name for o in self.session.get_outputs() if o.type.startswith("tensor")]
        self.inputs = {}
        for value in self.session.get_inputs():
            dtype = value.type.removeprefix("tensor(").removesuffix(")")
            dims = tuple(size or "?" for size in value.shape)
            self.inputs[value.name] = TensorSpec(_NUMPY_TYPES.get(dtype, dtype), dims)

    def run(self, inputs: Arrays) -> Arrays:
        return dict(zip(self.outputs, self.session.run(self.outputs, inputs), strict=True))
