"""Measures how far the outputs move when one layer alone is int8."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import helper, numpy_helper

from infersweep.isolation import report_progress
from infersweep.serving.tensors import Arrays
from infersweep_onnx import MODEL
from infersweep_onnx.files import replace_nodes, save
from infersweep_onnxruntime.session import OnnxRuntimeSession

_SWITCH = "infersweep.rounded_layer"
_LAYERS = ("MatMul", "Gemm", "Conv", "Attention")


def rank_layers(
    model: Path,
    operators: Collection[str],
    feeds: Sequence[Arrays],
    loss: Callable[[Sequence[tuple[Arrays, Arrays]]], float],
    threads: int,
) -> dict[str, float]:
    """The harm of each layer. Those that do most for the time that they save come first."""
    graph = onnx.load(model / MODEL)
    rounded = {*operators, "Gemm"} if "MatMul" in operators else set(operators)  # it makes MatMuls
    sizes = _add_switches(graph.graph, rounded & set(_LAYERS))
    with TemporaryDirectory() as scratch:
        save(graph, Path(scratch))
        del graph
        session = OnnxRuntimeSession(Path(scratch), threads)

    def outputs(layer: int) -> list[Arrays]:
        report_progress("ranking layers", layer + 1, len(sizes))
        return [session.run(feed | {_SWITCH: np.array(layer)}) for feed in feeds]

    exact = outputs(-1)
    harm = {name: loss([*zip(outputs(n), exact, strict=True)]) for n, name in enumerate(sizes)}
    return dict(sorted(harm.items(), key=lambda layer: -layer[1] / sizes[layer[0]]))


def _add_switches(graph: onnx.GraphProto, operators: Collection[str]) -> dict[str, int]:
    """Gives each layer a twin that rounds as int8 does, so that one session tries them all.

    Returns the size of each layer's weights.
    """
    weights, sizes, nodes = {t.name: t for t in graph.initializer}, dict[str, int](), []
    graph.input.append(helper.make_tensor_value_info(_SWITCH, onnx.TensorProto.INT64, []))
    for node in graph.node:
        if not (node.op_type in operators and node.name and node.input[1] in weights):
            nodes.append(node)
            continue
        own, values = f"{_SWITCH}.{len(sizes)}", numpy_helper.to_array(weights[node.input[1]])
        graph.initializer.append(numpy_helper.from_array(_rounded(values, node), f"{own}.weights"))
        graph.initializer.append(numpy_helper.from_array(np.array(len(sizes)), own))
        sizes[node.name] = values.size
        parts = [f"{own}.{part}" for part in ("int8", "scale", "zero")]
        rounding = [
            helper.make_node("DynamicQuantizeLinear", node.input[:1], parts),
            helper.make_node("DequantizeLinear", parts, [f"{own}.input"]),
        ]
        inputs = [f"{own}.input", f"{own}.weights", *node.input[2:]]
        branches = {
            "then_branch": _branch(node, inputs, f"{own}.rounded", rounding),
            "else_branch": _branch(node, node.input, f"{own}.exact", []),
        }
        nodes.append(helper.make_node("Equal", [_SWITCH, own], [f"{own}.on"]))
        nodes.append(helper.make_node("If", [f"{own}.on"], node.output[:1], **branches))  # type: ignore[arg-type]
    replace_nodes(graph, nodes)
    return sizes


def _branch(
    node: onnx.NodeProto, inputs: Sequence[str], name: str, before: list[onnx.NodeProto]
) -> onnx.GraphProto:
    twin = helper.make_node(node.op_type, inputs, [name], domain=node.domain)
    twin.attribute.extend(node.attribute)
    output = helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
    return helper.make_graph([*before, twin], name, [], [output])


def _rounded(weights: np.ndarray, node: onnx.NodeProto) -> np.ndarray:
    by_rows = node.op_type == "Conv" or any(a.name == "transB" and a.i for a in node.attribute)
    others = tuple(range(weights.ndim))[1:] if by_rows else tuple(range(weights.ndim))[:-1]
    step = np.abs(weights).max(others, keepdims=True) / 127 + 1e-30
    return np.asarray((weights / step).round() * step, weights.dtype)
