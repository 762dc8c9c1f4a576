"""Refuses a graph that would be wrong on a runtime that computes 64-bit types in 32 bits.

Only values that depend on the input data are checked. Arithmetic on shapes and constants is the
same on every call, so the output check already catches its errors.
"""

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from infersweep.errors import UnsupportedError
from infersweep.onnx_file import graph_inputs, subgraphs

_DATA_MOVEMENT = (
    *("Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split"),
    *("Squeeze", "Transpose", "Unsqueeze"),
)
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_BOUNDED = ("Clip", "Max", "Min", "NonMaxSuppression", *_COMPARISONS)
"""These operators use a huge constant only as a bound, so the nearest int32 works as well."""
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_WIDE_INTEGERS = (TensorProto.INT64, TensorProto.UINT64)


def require_32_bits(graph: onnx.GraphProto, runtime: str) -> None:
    _Walk(runtime).visit(graph)


class _Walk:
    def __init__(self, runtime: str) -> None:
        self.runtime = runtime
        self.variable: set[str] = set()
        self.doubles: set[str] = set()
        self.huge: set[str] = set()
        """Integer constants that do not fit 32 bits."""

    def visit(self, graph: onnx.GraphProto) -> None:
        self.variable.update(graph_inputs(graph))
        self.doubles.update(
            v.name for v in graph.input if v.type.tensor_type.elem_type == TensorProto.DOUBLE
        )
        for tensor in graph.initializer:
            self._constant([tensor.name], tensor)
        for node in graph.node:
            if node.op_type not in ("Shape", "Size"):
                self._node(node)

    def _node(self, node: onnx.NodeProto) -> None:
        kind, inputs = node.op_type, set(node.input)
        for body in subgraphs(node):
            self.visit(body)
            inputs |= {output.name for output in body.output}
        for attribute in node.attribute:
            if attribute.HasField("t"):
                self._constant(node.output, attribute.t)
            elif kind == "Constant" and _is_huge([attribute.i, *attribute.ints]):
                self.huge.update(node.output)
        to = next((a.i for a in node.attribute if a.name in ("to", "dtype")), None)
        reads_double = bool(inputs & self.doubles) and to not in _FLOATS
        values = {node.input[0]} if kind == "Slice" else inputs
        reads_huge = bool(values & self.huge) and kind not in _BOUNDED and to not in _FLOATS
        if inputs & self.variable:
            self.variable.update(node.output)
            if reads_double and kind not in _DATA_MOVEMENT:
                self._refuse(f"float64 as float32, and the graph's {kind} works on float64")
            if reads_huge:
                self._refuse(f"int64 as int32, and the graph's {kind} has a constant past 32 bits")
        if to == TensorProto.DOUBLE or (
            reads_double and not to and kind not in (*_COMPARISONS, "Equal")
        ):
            self.doubles.update(node.output)
        if reads_huge:
            self.huge.update(node.output)

    def _constant(self, names: Iterable[str], tensor: TensorProto) -> None:
        if tensor.data_type == TensorProto.DOUBLE:
            self.doubles.update(names)
        elif tensor.data_type in _WIDE_INTEGERS and _is_huge(numpy_helper.to_array(tensor)):
            self.huge.update(names)

    def _refuse(self, cause: str) -> None:
        raise UnsupportedError(f"{self.runtime} computes {cause}. Use backend=onnxruntime.")


def _is_huge(numbers: object) -> bool:
    array = np.asarray(numbers)
    return bool((array != array.astype(np.int32)).any())
