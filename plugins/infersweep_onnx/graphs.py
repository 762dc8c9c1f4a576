"""Walks a graph together with the branches and loop bodies in it."""

from collections.abc import Iterator

import onnx


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for body in subgraphs(node):
            yield from all_nodes(body)


def all_weights(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    graphs = [graph, *(body for node in all_nodes(graph) for body in subgraphs(node))]
    return {tensor.name: tensor for one in graphs for tensor in one.initializer}


def control_flow(graph: onnx.GraphProto) -> str:
    """The operators that hold subgraphs, as in `If and Loop`. Empty if there are none."""
    return " and ".join(sorted({node.op_type for node in graph.node if subgraphs(node)}))
