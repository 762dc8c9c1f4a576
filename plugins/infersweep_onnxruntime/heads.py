"""Finds a head that concatenates very different ranges, such as pixel boxes and 0-to-1 scores.

One int8 scale for the concatenated tensor would round the smaller values to zero.
"""

from collections.abc import Mapping

import onnx

_LAYERS = ("Conv", "ConvTranspose", "MatMul", "Gemm")
_MAX_RANGE_RATIO = (
    4  # widest range over narrowest; beyond it, the narrow part gets under 64 int8 levels
)


def unlike_heads(graph: onnx.GraphProto, spans: Mapping[str, float]) -> list[str]:
    """The names of the nodes after the last layers, for each output with such a Concat there.

    Unnamed nodes among them are given a name.
    """
    before_layer: set[str] = set()
    producers: dict[str, onnx.NodeProto] = {}
    for node in reversed(graph.node):
        if node.op_type in _LAYERS or not before_layer.isdisjoint(node.output):
            before_layer.update(filter(None, node.input))
        else:
            producers |= dict.fromkeys(filter(None, node.output), node)
    found: dict[str, onnx.NodeProto] = {}
    for output in graph.output:
        head, names = dict[str, onnx.NodeProto](), [output.name]
        while names:
            if (producer := producers.get(names.pop())) and producer.output[0] not in head:
                head[producer.output[0]] = producer
                names += producer.input
        if any(_mixes_ranges(node, spans) for node in head.values()):
            found |= head
    for node in found.values():
        node.name = node.name or node.output[0]
    return [node.name for node in found.values()]


def _mixes_ranges(node: onnx.NodeProto, spans: Mapping[str, float]) -> bool:
    parts = [spans[name] for name in node.input if spans.get(name)]
    return node.op_type == "Concat" and bool(parts) and max(parts) > _MAX_RANGE_RATIO * min(parts)
