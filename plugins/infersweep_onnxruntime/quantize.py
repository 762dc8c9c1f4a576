"""Int8, with activations scaled on each call or by calibrated ranges."""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
from onnxruntime.quantization import QuantType, quantize_dynamic, quantize_static, registry
from onnxruntime.quantization.calibrate import load_tensors_data

from infersweep.cache import link_files
from infersweep.errors import UnsupportedError, suggest
from infersweep.lossy import int8_facts
from infersweep.onnx_file import read_onnx
from infersweep.steps import Facts
from infersweep_onnx import MODEL
from infersweep_onnx.files import save
from infersweep_onnxruntime.calibrate import OPERATORS, PRODUCTS, RANGES
from infersweep_onnxruntime.outliers import tame_outliers
from infersweep_onnxruntime.recipes import Recipe
from infersweep_onnxruntime.tables import quantize_tables

_INT8_OPERATORS = ("Quantize", "Integer", "QLinear", "QAttention", "QGemm", "QEmbed")


def dynamic(out: Path, *, model: Path, recipe: Recipe, saturates: bool) -> Facts:
    _check_operators(recipe.operators, registry.IntegerOpsRegistry)
    with _quantizing(model, out, recipe, recipe.operators) as arguments:
        arguments["extra_options"]["EnableSubgraph"] = True
        quantize_dynamic(**arguments)
    return int8_facts(recipe.full_range, saturates)


def static(out: Path, *, model: Path, recipe: Recipe, saturates: bool) -> Facts:
    operators = json.loads((model / OPERATORS).read_bytes())
    _check_operators(operators, registry.QDQRegistry | registry.QLinearOpsRegistry)
    with _quantizing(model, out, recipe, operators) as arguments:
        if set(operators) <= set(PRODUCTS):  # what follows is in float, so rounding gains nothing
            arguments["extra_options"]["OpTypesToExcludeOutputQuantization"] = operators
        quantize_static(
            **arguments,
            activation_type=QuantType.QUInt8,
            calibrate_method=load_tensors_data(model / RANGES).calibration_method,
            calibration_cache_path=model / RANGES,
        )
    return int8_facts(recipe.full_range, saturates)


@contextmanager
def _quantizing(
    model: Path, out: Path, recipe: Recipe, operators: Collection[str]
) -> Iterator[dict[str, Any]]:
    """Gives the arguments that both quantizers take, and checks what they leave."""
    layers = read_onnx(model / MODEL).layers
    for name in set(recipe.keep_float) - set(layers):
        raise UnsupportedError(f"The graph has no layer {name}. {suggest(name, layers)}")
    tables, left = 0, list(operators)
    with TemporaryDirectory(dir=out) as scratch:  # the quantizer writes beside its input
        if recipe.refined:
            graph, left = onnx.load(model / MODEL), [name for name in left if name != "Gather"]
            if "Gather" in recipe.operators:
                tables = quantize_tables(graph.graph, recipe.keep_float)
            if not (model / RANGES).exists():  # else calibration did, before it took the ranges
                tame_outliers(graph.graph, recipe.keep_float)
            save(graph, Path(scratch))
            del graph
        else:
            link_files(model, Path(scratch))
        yield {
            "model_input": Path(scratch, MODEL),
            "model_output": out / MODEL,
            "op_types_to_quantize": left or ["nothing"],  # to it, an empty list means all
            # The dynamic quantizer makes a MatMul of each Gemm, and renames it.
            "nodes_to_exclude": [
                name + end for name in recipe.keep_float for end in ("", "_MatMul")
            ],
            "per_channel": recipe.per_channel,
            "reduce_range": recipe.reduce_range,
            "weight_type": QuantType.QInt8 if recipe.signed_weights else QuantType.QUInt8,
            "use_external_data_format": (model / f"{MODEL}.data").exists(),
            "extra_options": {
                "WeightSymmetric": True,
                "MatMulConstBOnly": not recipe.computed_products,
                # ONNX cannot infer the types that ONNX Runtime's fused operators give.
                "DefaultTensorType": onnx.TensorProto.FLOAT,
            },
        }
    if not tables and _int8_operators(out) <= _int8_operators(model):
        raise UnsupportedError(
            f"Nothing to quantize: the graph has no fp32 weights in {', '.join(operators)}."
        )


def _check_operators(names: Iterable[str], known: Collection[str]) -> None:
    for name in set(names) - set(known):
        raise UnsupportedError(f"{name} has no int8 form. {suggest(name, known)}")


def _int8_operators(folder: Path) -> int:
    counts = read_onnx(folder / MODEL).operators.items()
    return sum(
        n for name, n in counts if any(part.lower() in name.lower() for part in _INT8_OPERATORS)
    )
