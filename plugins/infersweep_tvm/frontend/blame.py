"""Finds the operator that TVM fails on. TVM's passes work on whole modules and do not name it."""

from bisect import bisect_left
from collections.abc import Callable

import onnx


def failing_operator(model: onnx.ModelProto, build: Callable[[onnx.ModelProto], object]) -> str:
    """The operator that ends the shortest prefix of the model that fails to build, if any."""
    nodes = model.graph.node

    def fails(last: int) -> bool:
        try:
            build(_up_to(model, last))
        except Exception:
            return True
        return False

    first = bisect_left(range(len(nodes)), True, key=fails)
    return str(nodes[first].op_type) if first < len(nodes) else ""


def _up_to(model: onnx.ModelProto, last: int) -> onnx.ModelProto:
    part = onnx.ModelProto()
    part.CopyFrom(model)
    graph = part.graph
    needed = {name for node in graph.node[last + 1 :] for name in node.input if name}
    needed |= {output.name for output in graph.output}
    del graph.node[last + 1 :], graph.output[:]
    for name in (name for node in graph.node for name in node.output if name in needed):
        graph.output.add(name=name)
    return part
