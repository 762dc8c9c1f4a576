"""Runs an ONNX file."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

from infersweep.serving.tensors import Arrays, RefusedError, TensorSpec

_NUMPY_TYPES = {"float": "float32", "double": "float64", "string": "object"}
_HEAVY = re.compile("Conv|MatMul|Gemm|Einsum|Attention|LSTM|GRU|RNN|Pool|Norm|Tree|SVM|Linear")
_PROVIDERS = {
    "cpu": ("CPUExecutionProvider", {}),
    # By default, fp32 matmuls use TF32's 10-bit mantissa, and the arena grows in powers of two.
    "cuda": ("CUDAExecutionProvider", {"use_tf32": 0, "arena_extend_strategy": "kSameAsRequested"}),
}


def require_provider(session: Any, provider: str) -> None:
    """Refuses a session whose heavy operators fall back to the CPU. Shape arithmetic may."""
    if (used := session.get_providers()[0]) != provider:
        raise RefusedError(
            f"ONNX Runtime would run on its {used}. It needs onnxruntime-gpu, and the CUDA and "
            "cuDNN that it was built for."
        )
    parts = session.get_provider_graph_assignment_info()
    others = [part for part in parts if part.ep_name != provider]
    left = {node.op_type for part in others for node in part.get_nodes()}
    if heavy := left if len(others) == len(parts) else set(filter(_HEAVY.search, left)):
        raise RefusedError(f"ONNX Runtime would run {', '.join(sorted(heavy))} on the CPU.")


class OnnxRuntimeSession:
    thread_safe = True

    def __init__(
        self, folder: Path, threads: int, device: str = "cpu", trace: Path | None = None
    ) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3  # graph warnings are of no use to a caller
        if trace:
            options.enable_profiling, options.profile_file_prefix = True, str(trace)
        provider, settings = _PROVIDERS[device]
        if device == "cuda":
            onnxruntime.preload_dlls()  # CUDA and cuDNN, where pip installed them
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        self.device = device
        self.session = onnxruntime.InferenceSession(
            folder / "model.onnx", options, [(provider, settings)], enable_fallback=False
        )
        if device != "cpu":
            require_provider(self.session, provider)
        self.outputs = [o.name for o in self.session.get_outputs() if o.type.startswith("tensor")]
        self.inputs = {}
        for value in self.session.get_inputs():
            dtype = value.type.removeprefix("tensor(").removesuffix(")")
            # ONNX Runtime reports a scalar and a tensor of unknown rank the same way.
            dims = tuple(size or "?" for size in value.shape) or None
            self.inputs[value.name] = TensorSpec(_NUMPY_TYPES.get(dtype, dtype), dims)

    def run(self, inputs: Arrays) -> Arrays:
        return dict(zip(self.outputs, self.session.run(self.outputs, inputs), strict=True))

    def staged(self, inputs: Arrays) -> Callable[[], None]:
        binding = self.session.io_binding()
        values = {
            name: onnxruntime.OrtValue.ortvalue_from_numpy(array, self.device)
            for name, array in inputs.items()
        }
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        for name in self.outputs:
            binding.bind_output(name, self.device)

        def call(_alive: object = values) -> None:
            self.session.run_with_iobinding(binding)
            binding.synchronize_outputs()

        return call
