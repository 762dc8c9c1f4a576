"""Finds the weights and the control flow of a graph, in its branches and loop bodies too."""

import onnx

from infersweep.onnx_file import all_nodes, subgraphs


def all_weights(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    graphs = [graph, *(body for node in all_nodes(graph) for body in subgraphs(node))]
    return {tensor.name: tensor for one in graphs for tensor in one.initializer}


def control_flow(graph: onnx.GraphProto) -> str:
    """The operators that hold subgraphs, as in `If and Loop`. Empty if there are none."""
    return " and ".join(sorted({node.op_type for node in graph.node if subgraphs(node)}))
