"""TVM's ONNX importer, mended where it would hide an operator from fusion."""

from functools import reduce
from typing import Any

import onnx

from infersweep.errors import UnsupportedError
from infersweep_onnx.files import opset
from infersweep_tvm.library import ONNXGraphImporter, relax, tvm

USE_ANOTHER = "Run this model with backend=onnxruntime."
_PAIRWISE = {"Max": relax.op.maximum, "Min": relax.op.minimum, "Sum": relax.op.add}


def import_onnx(model: onnx.ModelProto) -> Any:
    try:
        module = _Importer(None, "float32").from_onnx(model.graph, opset(model))
    except tvm.error.OpNotImplemented as error:
        names = str(error).rpartition(": ")[2]
        raise UnsupportedError(f"TVM has no {names}. {USE_ANOTHER}") from None
    passes = relax.transform
    return tvm.transform.Sequential(
        [passes.DecomposeOpsForInference(), passes.FoldConstant(), passes.CanonicalizeBindings()]
    )(module)


class _Importer(ONNXGraphImporter):  # type: ignore[misc]
    """TVM's own makes finished loops of Clip and of `same` padding, and stacks what Sum adds."""

    def _convert_operator(self, name: str, inputs: Any, attributes: Any, version: int) -> Any:
        if name == "Clip":
            result = inputs[0]
            for index, key, limit in ((1, "min", relax.op.maximum), (2, "max", relax.op.minimum)):
                bound = (
                    relax.const(attributes[key], result.ty.dtype)
                    if key in attributes
                    else inputs[index]
                )
                result = result if bound is None else self.bb.normalize(limit(result, bound))
            return result
        if name in _PAIRWISE and any(isinstance(one, relax.Var | relax.Call) for one in inputs):
            return reduce(lambda a, b: self.bb.normalize(_PAIRWISE[name](a, b)), inputs)
        if name == "Conv" and attributes.get("auto_pad", b"").startswith(b"SAME"):
            attributes["pads"] = _same_padding(inputs[0], inputs[1], attributes)
            del attributes["auto_pad"]
        return super()._convert_operator(name, inputs, attributes, version)


def _same_padding(image: Any, weights: Any, attributes: Any) -> list[int]:
    sizes, window = ([int(size) for size in one.ty.shape.values[2:]] for one in (image, weights))
    strides, dilations = (attributes.get(key, [1] * len(sizes)) for key in ("strides", "dilations"))
    totals = [
        max(0, (size - 1) // stride * stride + (extent - 1) * dilation + 1 - size)
        for size, extent, stride, dilation in zip(sizes, window, strides, dilations, strict=True)
    ]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return less + more if attributes["auto_pad"] == b"SAME_UPPER" else more + less
