"""ONNX Runtime on the CPU: offline rewrites, then dynamic quantization."""

from typing import ClassVar

from infersweep.backend import Backend, Request
from infersweep.steps import Step
from infersweep_onnx import LIBRARIES, onnx_model
from infersweep_onnxruntime.recipes import PRESETS, recipe_for


class OnnxRuntime(Backend):
    session = "infersweep_onnxruntime.session:OnnxRuntimeSession"
    worker = "onnx"
    libraries = LIBRARIES
    supports: ClassVar = {
        "optimization": ["none", "O1", "O2", "O3", "all"],
        "quantization": ["none", "dynamic_int8", *PRESETS],
    }

    def plan(self, request: Request) -> Step:
        manifest, model = request.manifest, onnx_model(request)
        if manifest.optimization != "none":
            model = self.step(
                "infersweep_onnxruntime.optimize:optimize",
                {
                    "model": model,
                    "level": manifest.optimization,
                    "source": request.source,
                    "cpu": request.cpu,
                },
                code=("infersweep_onnx",),
            )
        if manifest.quantization.name != "none":
            recipe = recipe_for(manifest.quantization, request.cpu)
            arguments = {"model": model, "recipe": recipe, "cpu": request.cpu}
            model = self.step("infersweep_onnxruntime.quantize:quantize", arguments)
        return model
