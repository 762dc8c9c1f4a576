"""Int8 embedding tables with a scale for each row.

ONNX Runtime uses one scale for a whole table, so a few large values cost every row its precision.
"""

from collections import Counter
from collections.abc import Collection

import numpy as np
import onnx
from onnx import helper, numpy_helper

from infersweep_onnx.files import replace_nodes

_SMALLEST = 4096  # values; a smaller table saves nothing worth its error


def quantize_tables(graph: onnx.GraphProto, keep_float: Collection[str]) -> int:
    """Rewrites the graph in place. Returns the number of tables quantized."""
    weights = {t.name: t for t in graph.initializer if t.data_type == onnx.TensorProto.FLOAT}
    readers, nodes, count = Counter(name for n in graph.node for name in n.input), [], 0
    for node in graph.node:
        by_rows = node.op_type == "Gather" and not any(a.i for a in node.attribute)
        table = weights.get(node.input[0]) if by_rows and readers[node.input[0]] == 1 else None
        if (
            not table
            or len(table.dims) != 2
            or np.prod(table.dims) < _SMALLEST
            or node.name in keep_float
        ):
            nodes.append(node)
            continue
        values, (name, ids), (out,) = numpy_helper.to_array(table), node.input, node.output
        scales = np.abs(values).max(1, keepdims=True) / 127 + np.float32(1e-30)
        table.CopyFrom(numpy_helper.from_array((values / scales).round().astype(np.int8), name))
        graph.initializer.append(numpy_helper.from_array(scales, f"{name}/scales"))
        nodes += [
            helper.make_node("Gather", [name, ids], [f"{out}/int8"], node.name),
            helper.make_node("Gather", [f"{name}/scales", ids], [f"{out}/scales"]),
            helper.make_node("Cast", [f"{out}/int8"], [f"{out}/whole"], to=onnx.TensorProto.FLOAT),
            helper.make_node("Mul", [f"{out}/whole", f"{out}/scales"], [out]),
        ]
        count += 1
        for declared in (graph.input, graph.value_info):  # these still declare the table float
            for index in [index for index, value in enumerate(declared) if value.name == name]:
                del declared[index]
    replace_nodes(graph, nodes)
    return count
