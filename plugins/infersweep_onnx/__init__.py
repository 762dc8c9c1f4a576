"""Steps that the ONNX backends share. Each artifact is a folder that holds MODEL."""

from infersweep.backend import Request
from infersweep.serving.tensors import Shapes
from infersweep.steps import Step

MODEL = "model.onnx"
LIBRARIES = ("onnx", "onnxruntime")
_CORE = ("infersweep",)


def onnx_model(request: Request) -> Step:
    """The source as ONNX with dynamic axes, plus the `exact` rewrites if the manifest asks."""
    if request.manifest.optimization == "exact":
        return Step(
            "infersweep_onnx.rewrites:make_exact",
            {"model": _source_as_onnx(request)},
            "onnx",
            LIBRARIES,
        )
    return _source_as_onnx(request)


def _source_as_onnx(request: Request) -> Step:
    arguments = {"source": request.source}
    if request.source.kind == "onnx":
        return Step("infersweep_onnx.files:adopt", arguments, "onnx", LIBRARIES, code=_CORE)
    libraries = ("torch", "transformers", "optimum", "optimum-onnx", *LIBRARIES)
    return Step("infersweep_onnx.export:export", arguments, "torch", libraries, extra="pytorch")


def static_model(request: Request, shapes: Shapes) -> Step:
    """The source at fixed shapes, with constants folded and unused computation removed."""
    arguments = {"model": _source_as_onnx(request), "shapes": shapes}
    return Step("infersweep_onnx.rewrites:make_static", arguments, "onnx", LIBRARIES)
