"""OpenVINO on the CPU, compiled for fixed shapes, with int8 through NNCF."""

from dataclasses import replace
from typing import ClassVar

from infersweep.backend import Backend, Request
from infersweep.backend.recipes import STATIC_INT8
from infersweep.errors import UnsupportedError
from infersweep.steps import Step
from infersweep_onnx import onnx_model


class OpenVino(Backend):
    session = "infersweep_openvino.session:OpenVinoSession"
    profiler = "infersweep_openvino.profiling:profile"
    worker = "openvino"
    libraries = ("openvino",)
    extra = "openvino"
    fixes_shapes = True
    recipes = (replace(STATIC_INT8, fields=("per_channel", "reduce_range", "method")),)
    supports: ClassVar = {
        "optimization": ["none", "exact"],
        "precision": ["fp32", "fp16", "bf16"],
    }

    def plan(self, request: Request) -> Step:
        manifest, quantization = request.manifest, request.manifest.quantization
        arguments = {"model": onnx_model(request), "to_fp16": manifest.precision == "fp16"}
        model = self.step("infersweep_openvino.build:convert", arguments, code=("infersweep_onnx",))
        if request.calibration:
            if quantization.method == "entropy":
                raise UnsupportedError("NNCF takes only method=minmax or percentile.")
            if manifest.precision == "fp16":
                raise UnsupportedError("openvino has no int8 together with precision=fp16.")
            saturates = request.cpu.saturates_int8
            arguments = {"model": model, "calibration": request.calibration, "saturates": saturates}
            model = Step(
                "infersweep_openvino.quantize:quantize",
                arguments | {"settings": quantization},
                self.worker,
                (*self.libraries, "nncf"),
                self.extra,
            )
        arguments = {"model": model, "gears": request.gears, "precision": manifest.precision}
        return self.step("infersweep_openvino.build:specialise", arguments | {"cpu": request.cpu})
