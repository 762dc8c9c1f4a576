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
        "optimization": ["none", "O1", "O2", "O3", "all", "exact"],
        "quantization": ["none", "dynamic_int8", "static_int8", "auto", *PRESETS],
        "precision": ["fp32", "fp16"],
    }

    def plan(self, request: Request) -> Step:
        manifest, model = request.manifest, onnx_model(request)
        quantization = manifest.quantization
        if manifest.optimization not in ("none", "exact"):
            model = self._optimize(model, manifest.optimization, request)
        if manifest.precision == "fp16":
            if quantization.name != "none":
                raise UnsupportedError("onnxruntime has no int8 together with precision=fp16.")
            return self._rewrite("halve:halve", model=model, cpu=request.cpu)
        if quantization.name == "auto":
            return self._search(model, request)
        return model if quantization.name == "none" else self._quantize(model, request)

    def _optimize(self, model: Step, level: str, request: Request) -> Step:
        return self._rewrite(
            "optimize:optimize", model=model, level=level, source=request.source, cpu=request.cpu
        )

    def _quantize(self, model: Step, request: Request) -> Step:
        settings, kind = request.manifest.quantization, "dynamic"
        if settings.budget or (settings.method and not settings.calibrated):
            raise UnsupportedError("quantization.method is for static_int8, and budget for auto.")
        if settings.fused:
            model = self._optimize(model, "O2", request)
        if request.calibration:
            choices = {"method": settings.method, "operators": settings.operators}
            kind, model = (
                "static",
                self._rewrite(
                    "calibrate:calibrate", model=model, calibration=request.calibration, **choices
                ),
            )
        recipe, saturates = recipe_for(settings, request.cpu), request.cpu.saturates_int8
        return self._rewrite(f"quantize:{kind}", model=model, recipe=recipe, saturates=saturates)

    def _search(self, model: Step, request: Request) -> Step:
        from infersweep.searching import Judge  # it imports the tasks, which --help need not

        manifest = request.manifest
        goal, on_examples = manifest.goal.min_retention, manifest.measure.scope == "pipeline"
        arguments = {
            "model": model,
            "calibration": request.calibration,
            "settings": manifest.quantization,
            "judge": Judge(request.task, request.shapes, request.cores, goal, on_examples),
            "source": request.source,
            "cpu": request.cpu,
        }
        code = ("infersweep", "infersweep_onnx")
        return self.step(f"{__name__}.auto:search", arguments, code=code, search=True)

    def _rewrite(self, function: str, **arguments: object) -> Step:
        return self.step(f"{__name__}.{function}", arguments, code=("infersweep_onnx",))
