"""Walks an ONNX graph and its subgraphs, and finds the inputs whose values affect its work."""

from collections.abc import Iterator

import onnx

_SIZE_INPUTS = {
    **dict.fromkeys(["ConstantOfShape", "If", "NonZero", "Unique"], (0,)),
    **dict.fromkeys(["Compress", "Expand", "OneHot", "Pad", "Split", "Tile", "TopK"], (1,)),
    **dict.fromkeys(["GRU", "LSTM", "RNN"], (4,)),
    "Loop": (0, 1),
    "NonMaxSuppression": (0, 1, 2, 3, 4),
    "Range": (0, 1, 2),
    "Resize": (2, 3),
    "Slice": (1, 2, 4),
}
"""The inputs of each operator whose values set the size of its output, or its number of steps."""


def all_nodes(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    """Yields the graph's nodes, including those in subgraphs."""
    for node in graph.node:
        yield node
        for inner in subgraphs(node):
            yield from all_nodes(inner)


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def deciding_inputs(graph: onnx.GraphProto, inputs: list[str]) -> tuple[str, ...]:
    """The inputs whose values, and not only shapes, decide how much work the graph does."""
    origins, deciding = {name: {name} for name in inputs}, set[str]()

    def reaching(*values: str) -> set[str]:
        return {origin for value in values for origin in origins.get(value, ())}

    def follow(graph: onnx.GraphProto) -> None:
        for node in graph.node:
            sizes = (i for i in _SIZE_INPUTS.get(node.op_type, ()) if i < len(node.input))
            deciding.update(reaching(*(node.input[index] for index in sizes)))
            read = set() if node.op_type in ("Shape", "Size") else reaching(*node.input)
            for inner in subgraphs(node):
                counters = 2 if node.op_type == "Loop" else 0  # iteration number and condition
                origins.update({value.name: read for value in inner.input[counters:]})
                follow(inner)
                read = read | reaching(*(value.name for value in inner.output))
                deciding.update(reaching(inner.output[0].name) if counters else ())
            origins.update(dict.fromkeys(filter(None, node.output), read))

    follow(graph)
    return tuple(name for name in inputs if name in deciding)
