"""Finds a head that joins values of unlike ranges, such as pixel boxes and scores from 0 to 1.

One int8 scale for the joined tensor would round the smaller values to nothing.
"""

from collections.abc import Mapping

import onnx

_LAYERS = ("Conv", "ConvTranspose", "MatMul", "Gemm")
_UNLIKE = 4  # times the narrowest part's span; that part then has under 64 of int8's steps


def unlike_heads(graph: onnx.GraphProto, spans: Mapping[str, float]) -> list[str]:
    """For each output with such a join after its last layers, all the nodes after those layers.

    Gives their names, and names those that had none.
    """
    before_layer: set[str] = set()
    makers: dict[str, onnx.NodeProto] = {}
    for node in reversed(graph.node):
        if node.op_type in _LAYERS or not before_layer.isdisjoint(node.output):
            before_layer.update(filter(None, node.input))
        else:
            makers |= dict.fromkeys(filter(None, node.output), node)
    found: dict[str, onnx.NodeProto] = {}
    for output in graph.output:
        head, names = dict[str, onnx.NodeProto](), [output.name]
        while names:
            if (maker := makers.get(names.pop())) and maker.output[0] not in head:
                head[maker.output[0]] = maker
                names += maker.input
        if any(_joins_unlike(node, spans) for node in head.values()):
            found |= head
    for node in found.values():
        node.name = node.name or node.output[0]
    return [node.name for node in found.values()]


def _joins_unlike(node: onnx.NodeProto, spans: Mapping[str, float]) -> bool:
    parts = [spans[name] for name in node.input if spans.get(name)]
    return node.op_type == "Concat" and bool(parts) and max(parts) > _UNLIKE * min(parts)
