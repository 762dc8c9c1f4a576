"""Takes quantized weights out of an ONNX graph, before Relax would fold them into floats."""

from collections import defaultdict
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from infersweep_onnx.files import attributes_of, replace_nodes
from infersweep_tvm.kernels.integers import IntegerWeights


def take_weights(graph: onnx.GraphProto) -> dict[str, IntegerWeights]:
    """Makes each dequantized weight of a Conv or MatMul an input. Other constants become floats."""
    stored, readers = {one.name: one for one in graph.initializer}, defaultdict(list)
    for node in graph.node:
        for place, name in enumerate(node.input):
            readers[name].append((node.op_type, place))
    taken, nodes, outputs = {}, [], {value.name for value in graph.output}
    for node in graph.node:
        is_constant = all(name in stored for name in node.input if name)
        settings = attributes_of(node)
        if node.op_type != "DequantizeLinear" or not is_constant or settings.get("block_size"):
            nodes.append(node)
            continue
        values, scales, zeros, *_ = *(numpy_helper.to_array(stored[n]) for n in node.input if n), 0
        if scales.dtype != np.float32 or values.dtype.kind not in "iu" or node.output[0] in outputs:
            nodes.append(node)
            continue
        along = [
            -1 if a == settings.get("axis", 1) % values.ndim else 1 for a in range(values.ndim)
        ]
        scales, zeros = (
            np.reshape(one, along if np.size(one) > 1 else ()) for one in (scales, zeros)
        )
        name, uses = node.output[0], set(readers[node.output[0]])
        is_matrix = uses == {("MatMul", 1)} and values.ndim == 2
        if values.itemsize == 1 and (is_matrix or uses == {("Conv", 1)}):
            taken[name] = _by_output(values, scales, zeros, axis=int(is_matrix))
            graph.input.append(
                helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, values.shape)
            )
        else:
            floats = np.subtract(values, zeros, dtype=np.int64).astype(np.float32) * scales
            graph.initializer.append(numpy_helper.from_array(np.asarray(floats), name))
    if len(nodes) < len(graph.node):
        replace_nodes(graph, nodes)
    return taken


def _by_output(values: NDArray[Any], scales: NDArray[Any], zeros: Any, axis: int) -> IntegerWeights:
    """Signed bytes with a scale for each output. Other weights are rounded to that form."""
    centred = (
        values if values.dtype == np.int8 and not np.any(zeros) else values.astype(np.int16) - zeros
    )
    is_by_output = scales.size == 1 or scales.shape[axis] > 1
    if is_by_output and -128 <= centred.min() <= centred.max() <= 127:
        return IntegerWeights(centred.astype(np.int8), np.resize(scales, values.shape[axis]))
    floats, others = centred * scales, tuple(a for a in range(values.ndim) if a != axis)
    scales = np.abs(floats).max(others, keepdims=True) / 127 + np.float32(1e-30)
    return IntegerWeights((floats / scales).round().astype(np.int8), scales.ravel())
