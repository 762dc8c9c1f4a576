"""ONNX Runtime on the CPU: offline rewrites, then int8 or fp16."""

from typing import ClassVar

from infersweep.backend import Backend, Request
from infersweep.errors import UnsupportedError
from infersweep.steps import Step
from infersweep_onnx import LIBRARIES, onnx_model
from infersweep_onnxruntime.recipes import PRESETS, recipe_for


class OnnxRuntime(Backend):
    session = "infersweep_onnxruntime.session:OnnxRuntimeSession"
    profiler = "infersweep_onnxruntime.profiling:profile"
    worker = "onnx"
    libraries = LIBRARIES
    runtime = ("onnxruntime",)
    supports: ClassVar = {
        "optimization": ["none", "O1", "O2", "O3", "all"],
        "quantization": ["none", "dynamic_int8", "static_int8", *PRESETS],
        "precision": ["fp32", "fp16"],
    }

    def plan(self, request: Request) -> Step:
        manifest, model = request.manifest, onnx_model(request)
        quantization = manifest.quantization
        if manifest.optimization != "none":
            arguments = {
                "level": manifest.optimization,
                "source": request.source,
                "cpu": request.cpu,
            }
            model = self._rewrite("optimize:optimize", model=model, **arguments)
        if manifest.precision == "fp16":
            if quantization.name != "none":
                raise UnsupportedError("onnxruntime has no int8 together with precision=fp16.")
            return self._rewrite("halve:halve", model=model, cpu=request.cpu)
        if quantization.name == "none":
            return model
        recipe, saturates = recipe_for(quantization, request.cpu), request.cpu.saturates_int8
        if not request.calibration:
            if quantization.method:
                raise UnsupportedError("quantization.method is for static_int8, which calibrates.")
            return self._rewrite(
                "quantize:dynamic", model=model, recipe=recipe, saturates=saturates
            )
        calibrated = self._rewrite(
            "calibrate:calibrate",
            model=model,
            calibration=request.calibration,
            method=quantization.method,
            operators=quantization.operators,
        )
        return self._rewrite(
            "quantize:static", model=calibrated, recipe=recipe, saturates=saturates
        )

    def _rewrite(self, function: str, **arguments: object) -> Step:
        return self.step(f"{__name__}.{function}", arguments, code=("infersweep_onnx",))
