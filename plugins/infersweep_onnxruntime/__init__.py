"""ONNX Runtime: offline rewrites, then int8 or fp16."""

from typing import ClassVar

from infersweep.backend import Backend, Request
from infersweep.errors import UnsupportedError
from infersweep.steps import Step
from infersweep_onnx import LIBRARIES, onnx_model
from infersweep_onnxruntime.recipes import (
    RECIPES,
    SEARCH,
    is_static,
    preparation,
    quantizer_settings,
)


class OnnxRuntime(Backend):
    session = "infersweep_onnxruntime.session:OnnxRuntimeSession"
    profiler = "infersweep_onnxruntime.profiling:profile"
    worker = "onnx"
    libraries = LIBRARIES
    runtime = ("onnxruntime",)
    recipes = RECIPES
    supports: ClassVar = {
        "optimization": ["none", "O1", "O2", "O3", "all", "exact"],
        "precision": ["fp32", "fp16"],
        "device": ["cpu", "cuda"],
    }

    def runtime_on(self, device: str) -> tuple[str, ...]:
        return ("onnxruntime-gpu",) if device == "cuda" else self.runtime

    def plan(self, request: Request) -> Step:
        manifest, model = request.manifest, onnx_model(request)
        quantization, on_cpu = manifest.quantization, manifest.device == "cpu"
        if not on_cpu and (quantization.name != "none" or manifest.optimization == "all"):
            raise UnsupportedError(
                "int8, and optimization=all, make operators that would fall back to the CPU."
            )
        cpu = request.cpu if on_cpu else None
        if manifest.optimization not in ("none", "exact"):
            level = {"level": manifest.optimization, "source": request.source, "cpu": cpu}
            model = self._rewrite("optimize:optimize", model=model, **level)
        if manifest.precision == "fp16":
            if quantization.name != "none":
                raise UnsupportedError("onnxruntime has no int8 together with precision=fp16.")
            return self._rewrite("fp16:to_fp16", model=model, cpu=cpu)
        if quantization.name == SEARCH.name:
            return self._search(model, request)
        return model if quantization.name == "none" else self._quantize(model, request)

    def _quantize(self, model: Step, request: Request) -> Step:
        settings, cpu = request.manifest.quantization, request.cpu
        for function, arguments in preparation(settings, request.calibration, request.source, cpu):
            model = self._rewrite(function, model=model, **arguments)
        return self._rewrite(
            "quantize:static" if is_static(settings) else "quantize:dynamic",
            model=model,
            recipe=quantizer_settings(settings, cpu),
            saturates=cpu.saturates_int8,
        )

    def _search(self, model: Step, request: Request) -> Step:
        from infersweep.bench.search import Evaluator  # lazy: --help need not load SciPy

        arguments = {
            "model": model,
            "calibration": request.calibration,
            "settings": request.manifest.quantization,
            "evaluator": Evaluator.of(request),
            "source": request.source,
            "cpu": request.cpu,
        }
        code = ("infersweep", "infersweep_onnx")
        return self.step(f"{__name__}.auto:search", arguments, code=code, search=True)

    def _rewrite(self, function: str, **arguments: object) -> Step:
        return self.step(f"{__name__}.{function}", arguments, code=("infersweep_onnx",))
