"""Steps that the ONNX backends share. Each artifact is a folder that holds MODEL."""

from infersweep.backend import Request, Source, environment_step
from infersweep.errors import UnsupportedError
from infersweep.serving.tensors import Shapes
from infersweep.steps import Step
from infersweep_pytorch import checkpoint

MODEL = "model.onnx"
LIBRARIES = ("onnx", "onnxruntime")
_CORE = ("infersweep",)
_OPTIMUM = ("optimum-onnx", "optimum", "transformers", "torch", "onnx")
_NOT_IN_OPTIMUM = ("image-feature-extraction", "object-detection")


def onnx_model(request: Request) -> Step:
    """The source as ONNX with dynamic axes, plus the `exact` rewrites if the manifest asks."""
    return (
        exact_model(request)
        if request.manifest.optimization == "exact"
        else _source_as_onnx(request)
    )


def exact_model(request: Request) -> Step:
    arguments = {"model": _source_as_onnx(request)}
    return Step("infersweep_onnx.rewrites:make_exact", arguments, "onnx", LIBRARIES)


def statistics(request: Request) -> Step | None:
    """Each layer's input, channel by channel, on the calibration examples if there are any."""
    arguments = {"model": exact_model(request), "calibration": request.calibration}
    return request.calibration and Step(
        "infersweep_onnx.statistics:collect", arguments, "onnx", LIBRARIES
    )


def _source_as_onnx(request: Request) -> Step:
    source = request.source
    if source.kind == "onnx":
        return Step(
            "infersweep_onnx.files:adopt", {"source": source}, "onnx", LIBRARIES, code=_CORE
        )
    model = checkpoint(request)
    if request.manifest.exporter == "optimum":
        return _through_optimum(model, source)
    function, libraries = "export_program", (*model.libraries, *LIBRARIES, "onnxscript")
    arguments: dict[str, object] = {"model": model}
    if not source.header:
        function, libraries = "export_checkpoint", libraries[:-1]
        arguments |= {"source": source, "shape": request.task.traced_shape(request.gears[0])}
    code = ("infersweep_pytorch",)
    return Step(f"{__name__}.export:{function}", arguments, "torch", libraries, "pytorch", code)


def _through_optimum(model: Step, source: Source) -> Step:
    reason = ""
    if source.header:
        reason = "exports checkpoints, and no .pt2"
    elif "pretrained_cfg" in source.config or source.task in _NOT_IN_OPTIMUM:
        reason = "is not set up for timm models, image embeddings or detectors"
    elif "rope_parameters" in source.config:
        reason = "runs on Transformers 4, which would ignore this checkpoint's rope_parameters"
    if reason:
        raise UnsupportedError(f"exporter=optimum {reason}. Use exporter=torch.")
    arguments = {"model": model, "task": source.task, "trusted": source.trusted}
    return environment_step("optimum", _OPTIMUM, f"{__name__}.optimum_export:export", arguments)


def static_model(request: Request, shapes: Shapes, model: Step | None = None) -> Step:
    """The source, or else `model`, at fixed shapes, folded and without unread work."""
    arguments = {"model": model or _source_as_onnx(request), "shapes": shapes}
    return Step("infersweep_onnx.rewrites:make_static", arguments, "onnx", LIBRARIES)
