"""An exact rewrite that skips computing values that no output reads.

A classifier's head reads one row of the last layer, so most of that layer needs to compute only
that row. Starting from each Gather or Slice with constant bounds, the rewrite walks upstream for as
long as operators treat the axis element by element, and slices their inputs instead.
"""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from infersweep.serving.tensors import Shape
from infersweep_onnx.files import opset, replace_nodes

_ELEMENTWISE = (
    *("Abs", "Add", "And", "Cast", "Clip", "Div", "Elu", "Equal", "Erf", "Exp", "Gelu", "Greater"),
    *("HardSigmoid", "HardSwish", "Identity", "IsNaN", "LeakyRelu", "Less", "Log", "Max", "Min"),
    *("Mul", "Neg", "Not", "Or", "Pow", "PRelu", "Reciprocal", "Relu", "Sigmoid", "Softplus"),
    *("Sqrt", "Sub", "Sum", "Tanh", "Where"),
)
_REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin")
_OLDEST_OPSET = 10  # Slice takes its bounds as inputs from here on
_SMALL = 1024
_DYNAMIC = 2**31 - 1  # stands for any size


class AxisSlice(NamedTuple):
    axis: int
    start: int
    stop: int


def drop_unread_work(model: onnx.ModelProto) -> None:
    """Rewrites a model in place. A dynamic axis can be sliced only to its first element."""
    nodes = model.graph.node
    has_subgraphs = any(a.HasField("g") for node in nodes for a in node.attribute)
    if (opset(model) or 0) >= _OLDEST_OPSET and not has_subgraphs:
        _Narrowing(model).apply()


class _Narrowing:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.graph = model.graph
        self.opset = opset(model) or 0
        self.shapes = _shapes(model)
        self.constants = {
            tensor.name: numpy_helper.to_array(tensor)
            for tensor in self.graph.initializer
            if math.prod(tensor.dims) <= _SMALL
        }

    def apply(self) -> None:
        # Walk backwards: a value is narrowed when all its consumers read the same slice.
        reads: dict[str, set[AxisSlice | None]] = defaultdict(set)
        for output in self.graph.output:
            reads[output.name].add(None)
        narrowed: dict[str, AxisSlice] = {}
        cuts: dict[str, dict[int, AxisSlice]] = {}
        for node in reversed(self.graph.node):
            name = node.output[0]
            window = next(iter(reads[name])) if len(reads[name]) == 1 else None
            if window and (axes := self._input_axes(node, window.axis)):
                narrowed[name] = window
                cuts[name] = {index: window._replace(axis=axis) for index, axis in axes.items()}
            else:
                cuts[name] = {0: read} if (read := self._window_read(node)) else {}
            for index, value in enumerate(node.input):
                reads[value].add(cuts[name].get(index))

        nodes = []
        for node in self.graph.node:
            name = node.output[0]
            if name in narrowed:
                for index, window in cuts[name].items():
                    if node.input[index] not in narrowed:
                        nodes.append(self._slice(node.input[index], window, f"{name}/cut{index}"))
                        node.input[index] = nodes[-1].output[0]
                if node.op_type == "Reshape":
                    axis, start, stop = narrowed[name]
                    shape = list(self.shapes[name])
                    shape[axis] = stop - start
                    node.input[1] = self._constant(f"{name}/shape", shape)
            elif cuts[name] and node.input[0] in narrowed:  # the original Gather or Slice
                if node.op_type == "Gather":
                    node.input[1] = self._constant(f"{name}/0", self.constants[node.input[1]] * 0)
                else:
                    node = helper.make_node("Identity", node.input[:1], node.output)
            nodes.append(node)
        replace_nodes(self.graph, nodes)
        del self.graph.value_info[:]

    def _window_read(self, node: onnx.NodeProto) -> AxisSlice | None:
        bounds = [self.constants.get(name) for name in node.input[1:]]
        if node.op_type not in ("Gather", "Slice") or node.input[0] not in self.shapes:
            return None
        if any(bound is None or bound.size != 1 for bound in bounds):
            return None
        shape, numbers = self.shapes[node.input[0]], [np.asarray(b).item() for b in bounds]
        if node.op_type == "Gather":
            axis = _attribute(node, "axis", 0)
            start, step = numbers[0] % shape[axis], 1
            stop = start + 1
        else:
            start, stop, axis, step = numbers + [0, 1][len(numbers) - 2 :]
            start, stop, _ = slice(start, stop).indices(shape[axis])
        is_part = step == 1 and 0 < stop - start < shape[axis]
        is_part &= shape[axis] != _DYNAMIC or (start, stop) == (0, 1)
        return AxisSlice(axis % len(shape), start, stop) if is_part else None

    def _input_axes(self, node: onnx.NodeProto, axis: int) -> dict[int, int]:
        """Maps each input that varies along this output axis to its matching axis."""
        known = all(name in self.shapes for name in (*node.input, *node.output) if name)
        if node.domain or len(node.output) > 1 or not known:
            return {}
        kind, out = node.op_type, self.shapes[node.output[0]]
        shapes = {index: self.shapes[name] for index, name in enumerate(node.input) if name}
        from_end = len(out) - axis
        broadcast = {
            index: len(shape) - from_end
            for index, shape in shapes.items()
            if len(shape) >= from_end and shape[-from_end] > 1
        }
        if kind in _ELEMENTWISE:
            return broadcast
        if kind in ("LayerNormalization", "Softmax", "LogSoftmax"):
            default = 1 if "Softmax" in kind and self.opset < 13 else -1
            return broadcast if axis < _attribute(node, "axis", default) % len(out) else {}
        if kind in _REDUCTIONS and len(shapes[0]) == len(out) and out[axis] != _DYNAMIC:
            return {0: axis}  # a kept axis longer than 1 was not reduced
        if kind == "MatMul" and min(map(len, shapes.values())) >= 2:
            return (
                broadcast if from_end > 2 else {2 - from_end: len(shapes[2 - from_end]) - from_end}
            )
        if kind == "Transpose":
            return {0: _attribute(node, "perm", range(len(out))[::-1])[axis]}
        if kind == "Reshape" and _DYNAMIC not in (*shapes[0], *out):
            for input_axis, size in enumerate(shapes[0]):
                if size == out[axis] and math.prod(shapes[0][:input_axis]) == math.prod(out[:axis]):
                    return {0: input_axis}
        return {}

    def _slice(self, value: str, window: AxisSlice, name: str) -> onnx.NodeProto:
        parts = {"start": window.start, "stop": window.stop, "axis": window.axis}
        bounds = [self._constant(f"{name}/{part}", [number]) for part, number in parts.items()]
        return helper.make_node("Slice", [value, *bounds], [name])

    def _constant(self, name: str, value: Any) -> str:
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value, np.int64), name))
        return name


def _attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def _shapes(model: onnx.ModelProto) -> dict[str, Shape]:
    known = ((name, one) for name, one in inferred_types(model).items() if one.HasField("shape"))
    return {name: tuple(dim.dim_value or _DYNAMIC for dim in one.shape.dim) for name, one in known}


def inferred_types(model: onnx.ModelProto) -> dict[str, Any]:
    """Infers shapes on a copy whose large weights are inputs: that is fast and fits protobuf."""
    graph = model.graph
    small = [tensor for tensor in graph.initializer if math.prod(tensor.dims) <= _SMALL]
    weights = [
        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in graph.initializer
        if math.prod(tensor.dims) > _SMALL
    ]
    outline = helper.make_graph(
        graph.node, "outline", [*graph.input, *weights], graph.output, small
    )
    inferred = onnx.shape_inference.infer_shapes(
        helper.make_model(outline, opset_imports=model.opset_import), data_prop=True
    ).graph
    stored = (helper.make_tensor_value_info(one.name, one.data_type, one.dims) for one in small)
    values = *stored, *inferred.input, *inferred.output, *inferred.value_info
    return {value.name: value.type.tensor_type for value in values}
