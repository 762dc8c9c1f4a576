"""Measures how far the outputs move when one layer alone is int8."""

import math
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from infersweep.serving.tensors import Arrays
from infersweep.workers.isolation import report_progress
from infersweep_onnx import MODEL
from infersweep_onnx.files import replace_nodes, runner

_SWITCH = "infersweep.rounded_layer"
_WEIGHTS = {
    **dict.fromkeys(["MatMul", "Gemm", "Conv", "Attention"], (1,)),
    **{"LSTM": (1, 2), "Gather": (0,)},
}
"""Which inputs hold the weights, for each kind of layer that has an int8 form."""


def rank_layers(
    model: Path,
    operators: Collection[str],
    feeds: Sequence[Arrays],
    loss: Callable[[Sequence[tuple[Arrays, Arrays]]], float],
    threads: int,
) -> dict[str, float]:
    """The output error from each layer alone in int8, sorted by error per weight, largest first.

    A layer's weight count stands in for the time that quantizing it saves.
    """
    graph = onnx.load(model / MODEL)
    # The quantizer turns each Gemm into a MatMul.
    rounded = {*operators, "Gemm"} if "MatMul" in operators else set(operators)
    sizes = _add_switches(graph.graph, rounded & _WEIGHTS.keys())
    run = runner(graph, threads)
    del graph

    def outputs(layer: int) -> list[Arrays]:
        report_progress("ranking layers", layer + 1, len(sizes))
        return [run(feed | {_SWITCH: np.array(layer)}) for feed in feeds]

    exact = outputs(-1)
    errors = {name: loss([*zip(outputs(n), exact, strict=True)]) for n, name in enumerate(sizes)}
    return dict(sorted(errors.items(), key=lambda layer: -layer[1] / sizes[layer[0]]))


def _add_switches(graph: onnx.GraphProto, operators: Collection[str]) -> dict[str, int]:
    """Adds a switchable fake-quantized copy of each layer, so that one session tests them all.

    Returns the size of each layer's weights.
    """
    weights, sizes, nodes = {t.name: t for t in graph.initializer}, dict[str, int](), []
    graph.input.append(helper.make_tensor_value_info(_SWITCH, onnx.TensorProto.INT64, []))
    for node in graph.node:
        places = _WEIGHTS[node.op_type] if node.op_type in operators else ()
        tensors = {i: weights[node.input[i]] for i in places if node.input[i] in weights}
        if not tensors or any(t.data_type != onnx.TensorProto.FLOAT for t in tensors.values()):
            nodes.append(node)
            continue
        own, inputs, rounding = f"{_SWITCH}.{len(sizes)}", list(node.input), []
        graph.initializer.append(numpy_helper.from_array(np.array(len(sizes)), own))
        sizes[node.name] = sum(math.prod(tensor.dims) for tensor in tensors.values())
        for place, tensor in tensors.items():
            inputs[place] = f"{own}.weights{place}"
            rounded = _rounded(numpy_helper.to_array(tensor), node)
            graph.initializer.append(numpy_helper.from_array(rounded, inputs[place]))
        if 0 not in tensors:  # input 0 is an activation
            parts, inputs[0] = [f"{own}.{part}" for part in ("int8", "scale", "zero")], f"{own}.x"
            rounding = [
                helper.make_node("DynamicQuantizeLinear", node.input[:1], parts),
                helper.make_node("DequantizeLinear", parts, inputs[:1]),
            ]
        branches = {
            "then_branch": _branch(node, inputs, f"{own}.rounded", rounding),
            "else_branch": _branch(node, node.input, f"{own}.exact", []),
        }
        nodes.append(helper.make_node("Equal", [_SWITCH, own], [f"{own}.on"]))
        outputs = list(filter(None, node.output))
        nodes.append(helper.make_node("If", [f"{own}.on"], outputs, **branches))  # type: ignore[arg-type]
    replace_nodes(graph, nodes)
    return sizes


def _branch(
    node: onnx.NodeProto, inputs: Sequence[str], name: str, before: list[onnx.NodeProto]
) -> onnx.GraphProto:
    results = [output and f"{name}.{output}" for output in node.output]
    twin = helper.make_node(node.op_type, inputs, results, domain=node.domain)
    twin.attribute.extend(node.attribute)
    outputs = [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, None) for n in results if n]
    return helper.make_graph([*before, twin], name, [], outputs)


def _rounded(weights: np.ndarray, node: onnx.NodeProto) -> np.ndarray:
    is_transposed = any(a.name == "transB" and a.i for a in node.attribute)
    by_rows = is_transposed or node.op_type in ("Conv", "Gather")
    others = tuple(range(weights.ndim))[1:] if by_rows else tuple(range(weights.ndim))[:-1]
    step = np.abs(weights).max(others, keepdims=True) / 127 + 1e-30
    return np.asarray((weights / step).round() * step, weights.dtype)
