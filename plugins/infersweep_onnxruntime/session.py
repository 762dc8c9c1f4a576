"""Runs an ONNX file."""

import os
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

from infersweep.serving.tensors import Arrays, TensorSpec

_NUMPY_TYPES = {"float": "float32", "double": "float64", "string": "object"}


class OnnxRuntimeSession:
    def __init__(self, folder: Path, threads: int, trace: Path | None = None) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3  # its warnings about the graph mean nothing to a caller
        if trace:
            options.enable_profiling, options.profile_file_prefix = True, str(trace)
        self.session = onnxruntime.InferenceSession(
            folder / "model.onnx", options, ["CPUExecutionProvider"]
        )
        self.outputs = [o.name for o in self.session.get_outputs() if o.type.startswith("tensor")]
        self.inputs = {}
        for value in self.session.get_inputs():
            dtype = value.type.removeprefix("tensor(").removesuffix(")")
            # It reports a scalar and a tensor of unknown rank alike.
            dims = tuple(size or "?" for size in value.shape) or None
            self.inputs[value.name] = TensorSpec(_NUMPY_TYPES.get(dtype, dtype), dims)

    def run(self, inputs: Arrays) -> Arrays:
        return dict(zip(self.outputs, self.session.run(self.outputs, inputs), strict=True))
