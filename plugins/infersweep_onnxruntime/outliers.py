"""Moves a layer norm's largest gains into the weights that follow it.

In a transformer's norms, a few channels have gains many times larger than the rest. They would set
the activation's single int8 scale, and leave the other channels few quantization levels. The
rewrite is exact in float.
"""

from collections import Counter
from collections.abc import Collection

import numpy as np
import onnx
from onnx import helper, numpy_helper

from infersweep_onnx.files import replace_nodes

_GAIN_INPUT = {"LayerNormalization": 1, "SkipLayerNormalization": 2}
_OUTLIER = 2  # times the median gain


def tame_outliers(graph: onnx.GraphProto, keep_float: Collection[str]) -> None:
    weights = {t.name: t for t in graph.initializer if t.data_type == onnx.TensorProto.FLOAT}
    readers = Counter(name for node in graph.node for name in node.input)
    excess, tamed, nodes = {}, set(), []
    for node in graph.node:
        if node.op_type in _GAIN_INPUT and node.input[_GAIN_INPUT[node.op_type]] in weights:
            gains = np.abs(numpy_helper.to_array(weights[node.input[_GAIN_INPUT[node.op_type]]]))
            if gains.ndim == 1 and gains.max() > _OUTLIER * np.median(gains) > 0:
                excess[node.output[0]] = np.maximum(gains / np.median(gains), 1)
        elif node.op_type in ("MatMul", "Attention") and node.name not in keep_float:
            value, name = node.input[:2]
            if (
                value in excess
                and name in weights
                and readers[name] == 1
                and len(weights[name].dims) == 2
            ):
                scaled = numpy_helper.to_array(weights[name]) * excess[value][:, None]
                weights[name].CopyFrom(numpy_helper.from_array(scaled, name))
                node.input[0] = f"{value}/tamed"
                if value not in tamed:
                    tamed.add(value)
                    graph.initializer.append(
                        numpy_helper.from_array(1 / excess[value], f"{value}/taming")
                    )
                    nodes.append(
                        helper.make_node("Mul", [value, f"{value}/taming"], node.input[:1])
                    )
        nodes.append(node)
    replace_nodes(graph, nodes)
