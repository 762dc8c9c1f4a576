"""MindSpore Lite: ONNX to MindIR, for the CPU or Ascend. It runs in a separate interpreter."""

from collections.abc import Mapping
from typing import ClassVar

from infersweep.backend import Backend, Request
from infersweep.errors import UnsupportedError
from infersweep.manifest import Manifest
from infersweep.steps import Step
from infersweep_mindspore_lite import ascend
from infersweep_mindspore_lite.reading import with_config
from infersweep_onnx import LIBRARIES, onnx_model


class MindSporeLite(Backend):
    session = "infersweep_mindspore_lite.runtime:MindSporeSession"
    worker = "data"
    libraries = ("mindspore-lite",)
    environment = "mindspore"
    fixes_shapes = True
    options = ascend.AscendOptions
    supports: ClassVar = {"device": ["cpu", "ascend"], "precision": ["fp32", "fp16"]}

    def complete(self, manifest: Manifest) -> Manifest:
        return with_config(manifest)

    def settings_files(self, request: Request) -> Mapping[str, str]:
        manifest = request.manifest
        needs_config = manifest.device == "ascend" and manifest.precision in self.offers(
            "precision"
        )
        if not needs_config or ascend.gear_refusal(request.gears):
            return {}
        return {ascend.FILE: ascend.write_config(manifest, request.gears)}

    def plan(self, request: Request) -> Step:
        manifest = request.manifest
        if manifest.device == "ascend" and (reason := ascend.gear_refusal(request.gears)):
            raise UnsupportedError(reason)
        config = self.settings_files(request).get(ascend.FILE)
        ascend_only = ["precision=fp16"] * (manifest.precision == "fp16")
        ascend_only += [f"backend.{option}" for option in manifest.backend.options]
        if ascend_only and not config:
            raise UnsupportedError(
                f"On the CPU, {' and '.join(ascend_only)} would change nothing. Use device=ascend."
            )
        model = Step(
            f"{__name__}.rewrites:make_convertible",
            {"model": onnx_model(request)},
            "onnx",
            LIBRARIES,
            code=("infersweep_onnx",),
        )
        # A CPU model takes any shape. Ascend compiles for each gear, or for the one fixed shape.
        shapes = request.shapes if config and len(request.gears) == 1 else None
        arguments = {"model": model, "config": config, "shapes": shapes}
        converted = self.guest_step(request, f"{__name__}.runtime:convert", arguments)
        geared = {"model": converted, "gears": request.gears}
        return Step(f"{__name__}.rewrites:add_gears", geared, "onnx")
