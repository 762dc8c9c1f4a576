"""Dynamic and static int8 quantization."""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
from onnxruntime.quantization import QuantType, quantize_dynamic, quantize_static, registry
from onnxruntime.quantization.calibrate import load_tensors_data

from infersweep.backend.recipes import int8_facts
from infersweep.cache import link_files
from infersweep.errors import UnsupportedError, suggest
from infersweep.onnx_file import all_nodes, subgraphs
from infersweep.steps import Facts
from infersweep_onnx import MODEL
from infersweep_onnx.files import save
from infersweep_onnx.graphs import all_weights, control_flow
from infersweep_onnx.rewrites import folded
from infersweep_onnx.tables import quantize_tables
from infersweep_onnxruntime.calibrate import OPERATORS, PRODUCTS, RANGES
from infersweep_onnxruntime.heads import unlike_heads
from infersweep_onnxruntime.outliers import tame_outliers
from infersweep_onnxruntime.recipes import QuantizerSettings

_INT8_OPERATORS = ("Quantize", "Integer", "QLinear", "QAttention", "QGemm", "QEmbed")


def dynamic(out: Path, *, model: Path, recipe: QuantizerSettings, saturates: bool) -> Facts:
    _check_operators(recipe.operators, registry.IntegerOpsRegistry)
    with _quantizing(model, out, recipe, recipe.operators) as arguments:
        arguments["extra_options"]["EnableSubgraph"] = True
        quantize_dynamic(**arguments)
    return int8_facts(recipe.full_range, saturates)


def static(out: Path, *, model: Path, recipe: QuantizerSettings, saturates: bool) -> Facts:
    operators = json.loads((model / OPERATORS).read_bytes())
    _check_operators(operators, registry.QDQRegistry | registry.QLinearOpsRegistry)
    with _quantizing(model, out, recipe, operators) as arguments:
        if set(operators) <= set(PRODUCTS):  # their consumers run in float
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
    model: Path, out: Path, recipe: QuantizerSettings, operators: Collection[str]
) -> Iterator[dict[str, Any]]:
    """Yields the arguments that both quantizers take, then checks that something was quantized."""
    graph = onnx.load(model / MODEL, load_external_data=recipe.refined)
    layers, before = [node.name for node in all_nodes(graph.graph)], _int8_operators(graph.graph)
    branching, computes_weights = control_flow(graph.graph), _computes_weights(graph.graph)
    for name in set(recipe.keep_float) - set(layers):
        raise UnsupportedError(f"The graph has no layer {name}. {suggest(name, layers)}")
    tables, left, float_layers = 0, list(operators), list(recipe.keep_float)
    is_static = (model / RANGES).exists()
    with TemporaryDirectory(dir=out) as scratch:  # the quantizer writes beside its input
        if recipe.refined:
            left = [name for name in left if name != "Gather"]
            if computes_weights and not is_static:
                graph = folded(model / MODEL)
            if "Gather" in recipe.operators:
                tables = quantize_tables(graph.graph, recipe.keep_float)
            if is_static:
                float_layers += unlike_heads(graph.graph, _spans(model))
            else:  # for static int8, calibration already did this before it took the ranges
                tame_outliers(graph.graph, recipe.keep_float)
            save(graph, Path(scratch))
        else:
            link_files(model, Path(scratch))
        del graph
        yield {
            "model_input": Path(scratch, MODEL),
            "model_output": out / MODEL,
            "op_types_to_quantize": left or ["nothing"],  # an empty list would mean all types
            # The dynamic quantizer makes a MatMul of each Gemm, and renames it.
            "nodes_to_exclude": [name + end for name in float_layers for end in ("", "_MatMul")],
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
    if tables or _int8_operators(onnx.load(out / MODEL, load_external_data=False).graph) > before:
        return
    if is_static and branching:
        raise UnsupportedError(
            f"Static int8 cannot calibrate inside the graph's {branching}, and finds no fp32 "
            "weights outside. Use quantization=dynamic_int8."
        )
    if computes_weights and not recipe.refined:
        raise UnsupportedError(
            "This preset quantizes only stored weights, but the graph computes its weights from "
            "constants. Add optimization=exact, or use quantization=dynamic_int8."
        )
    raise UnsupportedError(
        f"Nothing to quantize: the graph has no fp32 weights in {', '.join(operators)}."
    )


def _computes_weights(graph: onnx.GraphProto) -> bool:
    """Whether nodes compute a layer's weights. The quantizer sees only initializers."""
    nodes, stored, computed = list(all_nodes(graph)), {"", *all_weights(graph)}, set[str]()
    for node in nodes:
        if not subgraphs(node) and all(name in stored or name in computed for name in node.input):
            computed.update(node.output)
    return any(node.op_type in (*PRODUCTS, "LSTM") and node.input[1] in computed for node in nodes)


def _spans(model: Path) -> dict[str, float]:
    """The width of each calibrated tensor's range, extended to include 0 as int8 ranges are."""
    ranges = {name: data.range_value for name, data in load_tensors_data(model / RANGES).items()}
    return {name: max(high.item(), 0) - min(low.item(), 0) for name, (low, high) in ranges.items()}


def _check_operators(names: Iterable[str], known: Collection[str]) -> None:
    for name in set(names) - set(known):
        raise UnsupportedError(f"{name} has no int8 form. {suggest(name, known)}")


def _int8_operators(graph: onnx.GraphProto) -> int:
    kinds = (node.op_type.lower() for node in all_nodes(graph))
    return sum(any(part.lower() in kind for part in _INT8_OPERATORS) for kind in kinds)
