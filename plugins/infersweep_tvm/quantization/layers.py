"""A graph's layers, and the edits that quantizing one makes."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from infersweep.onnx_file import all_nodes
from infersweep_onnx.files import replace_nodes
from infersweep_tvm.kernels.steps import PAIR_LIMIT, WORD, pair_sums

Array = NDArray[Any]
_TINY = np.float32(1e-30)


class Editor:
    """Collects new nodes around the old ones, and puts them all in place at the end."""

    def __init__(self, graph: onnx.GraphProto, keep_float: Collection[str]) -> None:
        self.graph, self.keep_float = graph, keep_float
        self.stored = {
            t.name: t for t in graph.initializer if t.data_type == onnx.TensorProto.FLOAT
        }
        self.makers = {name: node for node in graph.node for name in node.output}
        self.readers = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self.readers[name].append(node)
        self.renamed: dict[str, list[onnx.NodeProto]] = {}
        """For a value: the nodes that make what all its readers get in its place."""
        self._instead: dict[str, list[onnx.NodeProto]] = {}

    def layers(self, *kinds: str) -> list[onnx.NodeProto]:
        nodes = (n for n in self.graph.node if n.op_type in kinds and n.name not in self.keep_float)
        return [
            node
            for node in nodes
            if node.input[1] in self.stored and node.input[0] not in self.stored
        ]

    def array(self, name: str) -> Array:
        return numpy_helper.to_array(self.stored[name])

    def constant(self, name: str, value: Any) -> str:
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def dequantized(self, name: str, values: Array, scales: Array, axis: int) -> onnx.NodeProto:
        parts = {"int8": values, "scales": scales, "zeros": np.zeros(len(scales), np.int8)}
        inputs = [self.constant(f"{name}/{part}", value) for part, value in parts.items()]
        return helper.make_node("DequantizeLinear", inputs, [name], axis=axis)

    def replace(self, node: onnx.NodeProto, nodes: list[onnx.NodeProto]) -> None:
        self._instead[node.output[0]] = nodes

    def finish(self) -> None:
        graph, nodes, waiting = self.graph, [], dict(self.renamed)
        for node in (new for old in graph.node for new in self._instead.get(old.output[0], [old])):
            for place, name in enumerate(node.input):
                if name in self.renamed:
                    nodes += waiting.pop(name, [])
                    node.input[place] = self.renamed[name][-1].output[0]
            nodes.append(node)
        replace_nodes(graph, nodes)
        used = {name for node in all_nodes(graph) for name in node.input} | {
            v.name for v in graph.output
        }
        unused = self.stored.keys() - used
        for declared in graph.initializer, graph.input:
            for place in reversed(range(len(declared))):
                if declared[place].name in unused:
                    del declared[place]


def rounded_weights(runs: Array, words: int) -> tuple[Array, Array]:
    """Bytes, and a scale for each column, of weights that are [run, depth, column].

    With `words`, the scales leave room to add that many words' products in 16 bits.
    """
    scales = np.maximum(runs.max((0, 1)), -runs.min((0, 1))) / 127 + _TINY
    if not words:
        return np.rint(runs / scales).astype(np.int8), scales
    if runs.shape[1] % WORD:  # which bytes will share a sum is not known, so any two must fit
        scales *= np.float32(127 / (PAIR_LIMIT // 2))
        return np.rint(runs / scales).astype(np.int8), scales
    words = next(n for n in (words, 2, 1) if n <= words and runs.shape[1] % (WORD * n) == 0)
    scales = np.maximum(scales, pair_sums(runs, words) / (PAIR_LIMIT - 1))
    values, columns = np.empty(runs.shape, np.int8), np.arange(len(scales))
    while len(columns):  # rounding may carry a sum over the limit
        values[..., columns] = own = np.rint(runs.take(columns, -1) / scales[columns]).astype(
            np.int8
        )
        columns = columns[pair_sums(own, words) > PAIR_LIMIT]
        scales[columns] *= np.float32(1.01)
    return values, scales
