"""Steps that the ONNX backends share. Each artifact is a folder that holds MODEL."""

from infersweep.backend import Request
from infersweep.serving.tensors import Shapes
from infersweep.steps import Step

MODEL = "model.onnx"
LIBRARIES = ("onnx", "onnxruntime")


def onnx_model(request: Request) -> Step:
    """The source as an ONNX file, with its dynamic axes."""
    arguments = {"source": request.source}
    if request.source.kind == "onnx":
        return Step("infersweep_onnx.files:adopt", arguments, "onnx", LIBRARIES)
    libraries = ("torch", "transformers", "optimum", "optimum-onnx", *LIBRARIES)
    return Step("infersweep_onnx.export:export", arguments, "torch", libraries, extra="pytorch")


def static_model(request: Request, shapes: Shapes) -> Step:
    """The same at these shapes, with its constants folded and its unread work removed."""
    arguments = {"model": onnx_model(request), "shapes": shapes}
    return Step("infersweep_onnx.static:make_static", arguments, "onnx", LIBRARIES)
