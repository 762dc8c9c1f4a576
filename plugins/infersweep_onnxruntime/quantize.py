"""Dynamic int8 quantization."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.quantization.registry import IntegerOpsRegistry

from infersweep.errors import UnsupportedError, suggest
from infersweep.machine import Cpu
from infersweep.steps import Facts
from infersweep_onnx import MODEL
from infersweep_onnxruntime.recipes import Recipe

_SATURATION = (
    "This CPU has no VNNI, so full-range int8 products saturate: use quantization=dynamic_int8, "
    "or quantization.reduce_range=true."
)


def quantize(out: Path, *, model: Path, recipe: Recipe, cpu: Cpu) -> Facts:
    for name in set(recipe.operators) - IntegerOpsRegistry.keys():
        raise UnsupportedError(f"{name} has no int8 form. {suggest(name, IntegerOpsRegistry)}")
    with TemporaryDirectory(dir=out) as scratch:  # the quantizer writes beside its input
        shutil.copytree(model, scratch, dirs_exist_ok=True)
        quantize_dynamic(
            Path(scratch, MODEL),
            out / MODEL,
            op_types_to_quantize=list(recipe.operators),
            per_channel=recipe.per_channel,
            reduce_range=recipe.reduce_range,
            weight_type=QuantType.QInt8 if recipe.signed_weights else QuantType.QUInt8,
            use_external_data_format=(model / f"{MODEL}.data").exists(),
            extra_options={
                "WeightSymmetric": True,
                "MatMulConstBOnly": not recipe.computed_products,
                "EnableSubgraph": True,
                # ONNX cannot infer the types that ONNX Runtime's fused operators give.
                "DefaultTensorType": onnx.TensorProto.FLOAT,
            },
        )
    if _int8_weights(out) <= _int8_weights(model):
        raise UnsupportedError(
            f"Nothing to quantize: the graph has no fp32 weights in {', '.join(recipe.operators)}."
        )
    saturates = cpu.saturates_int8 and recipe.signed_weights and not recipe.reduce_range
    return Facts(risk=_SATURATION if saturates else "")


def _int8_weights(folder: Path) -> int:
    weights = onnx.load(folder / MODEL, load_external_data=False).graph.initializer
    int8 = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
    return sum(tensor.data_type in int8 for tensor in weights)
