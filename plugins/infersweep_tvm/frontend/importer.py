"""TVM's ONNX importer, patched where it would be wrong or hide an operator from fusion."""

import traceback
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
import onnx

from infersweep.errors import UnsupportedError, in_brief
from infersweep.serving.tensors import Shape
from infersweep_onnx.files import opset
from infersweep_onnx.graphs import control_flow
from infersweep_tvm.frontend.indices import bounded, table_sizes
from infersweep_tvm.library import ONNXGraphImporter, relax, tirx, tvm

USE_ANOTHER = "Run this model with backend=onnxruntime."
_PAIRWISE = {"Max": relax.op.maximum, "Min": relax.op.minimum, "Sum": relax.op.add}


def import_onnx(model: onnx.ModelProto) -> tuple[Any, list[str]]:
    """Returns a module and each index check's message. The checks' flags follow the outputs."""
    graph = model.graph
    if branching := control_flow(graph):
        raise UnsupportedError(
            f"The branches of the graph's {branching} depend on the data. {USE_ANOTHER}"
        )
    # Without explicit shapes, the importer treats an axis of size 0 as dynamic.
    shapes = {v.name: [dim.dim_value for dim in v.type.tensor_type.shape.dim] for v in graph.input}
    importer, outputs = _Importer(shapes), len(graph.output)
    try:
        module = importer.from_onnx(graph, opset(model))
    except tvm.error.OpNotImplemented as error:
        names = str(error).rpartition(": ")[2]
        raise UnsupportedError(f"TVM does not support {names}. {USE_ANOTHER}") from None
    finally:
        del graph.output[outputs:]
    passes = relax.transform
    module = tvm.transform.Sequential(
        [passes.DecomposeOpsForInference(), passes.FoldConstant(), passes.CanonicalizeBindings()]
    )(module)
    return module, [message for message, _ in importer.checks]


def failure_of(operator: str, error: Exception) -> UnsupportedError:
    """Logs the traceback, and returns an error that names the operator."""
    traceback.print_exception(error)
    cause = in_brief(error)[:200].rstrip(".") or type(error).__name__
    return UnsupportedError(f"TVM cannot compile the graph's {operator} ({cause}). {USE_ANOTHER}")


def static_shape(expr: Any) -> Shape | None:
    sizes = getattr(expr.ty.shape, "values", None)
    if sizes is None or not all(isinstance(size, tirx.IntImm) for size in sizes):
        return None
    return tuple(map(int, sizes))


class _Importer(ONNXGraphImporter):  # type: ignore[misc]
    def __init__(self, shapes: dict[str, list[int]]) -> None:
        super().__init__(shapes, "float32", sanitize=False)
        self.checks: list[tuple[str, Any]] = []

    def _construct_nodes(self, graph: onnx.GraphProto) -> None:
        super()._construct_nodes(graph)
        for number, (_, flag) in enumerate(self.checks):
            self._nodes[graph.output.add(name=f"infersweep.check{number}").name] = flag

    def _convert_operator(self, name: str, inputs: Any, attributes: Any, version: int) -> Any:
        unshaped = UnsupportedError(
            f"The output shapes of the graph's {name} depend on the data. {USE_ANOTHER}"
        )
        if name == "NonMaxSuppression":  # the importer would fail before it gave a shape
            raise unshaped
        try:
            self._check_indices(name, inputs, attributes, version)
            result = self._convert(name, inputs, attributes, version)
            result = self.bb.normalize(result) if isinstance(result, relax.Expr) else result
        except MemoryError:
            raise
        except Exception as error:
            raise failure_of(name, error) from None
        for part in result.fields if isinstance(result, relax.Tuple) else [result]:
            if isinstance(part.ty, relax.TensorType) and static_shape(part) is None:
                raise unshaped
        return result

    def _check_indices(self, name: str, inputs: Any, attributes: Any, version: int) -> None:
        shapes = [one if one is None else _shape(one) for one in inputs]
        if name == "MaxUnpool":  # its indices refer to its output
            shapes[0] = _shape(super()._convert_operator(name, inputs, attributes, version))
        for place, sizes in table_sizes(name, shapes, attributes).items():
            inputs[place], flag = bounded(self.bb, inputs[place], sizes)
            if flag is not None:
                layer = f"{name} {attributes['tvm_custom']['name']}".strip()
                table = "x".join(map(str, sizes))
                self.checks.append(
                    (f"{layer} got an index outside its table of {table} rows.", flag)
                )

    def _convert(self, name: str, inputs: Any, attributes: Any, version: int) -> Any:
        """Replaces TVM's converters that are wrong or block fusion.

        TVM lowers Clip and `same` padding straight to loops, and stacks the inputs of Sum.
        """
        op, x = relax.op, inputs[0]
        if name == "BatchNormalization" and attributes.get("training_mode"):
            raise NotImplementedError("It would use the stored statistics in training mode")
        if name == "Clip":
            for index, key, kind in ((1, "min", "Max"), (2, "max", "Min")):
                bound = (
                    relax.const(attributes[key], x.ty.dtype) if key in attributes else inputs[index]
                )
                x = x if bound is None else self._pairwise(kind, x, bound)
            return x
        if name in _PAIRWISE and any(isinstance(one, relax.Var | relax.Call) for one in inputs):
            return reduce(lambda a, b: self._pairwise(name, a, b), inputs)
        if name == "Relu" and _drops_nan(x):
            return self._pairwise("Max", x, relax.const(0, x.ty.dtype))
        if name == "Sign" and "float" in str(x.ty.dtype):
            return op.where(op.isnan(x), x, op.sign(x))
        if name == "IsInf":  # TVM's converter ignores which signs are asked for
            found = op.isinf(x)
            for key, other in (("detect_negative", op.greater), ("detect_positive", op.less)):
                if not attributes.get(key, 1):
                    found = op.logical_and(found, other(x, relax.const(0, x.ty.dtype)))
            return found
        if name == "LayerNormalization" and not _is_plain_norm(inputs, attributes):
            return self._layer_norm(inputs, attributes)
        if name == "Conv" and attributes.get("auto_pad", b"").startswith(b"SAME"):
            attributes["pads"] = _same_padding(x, inputs[1], attributes)
            del attributes["auto_pad"]
        if name in ("ReduceMax", "ReduceMin") and isinstance(x.ty, relax.TensorType):
            return self._extreme(name, inputs, attributes, version)
        if name == "Split" and (parts := self._split(inputs, attributes)):
            return relax.Tuple(parts) if parts[1:] else parts[0]
        if name == "Concat" and (filled := [one for one in inputs if all(_shape(one))]):
            inputs = filled
        return super()._convert_operator(name, inputs, attributes, version)

    def _extreme(self, name: str, inputs: Any, attributes: Any, version: int) -> Any:
        """TVM reduces no booleans, and starts from the largest finite float, not from infinity."""
        op, x, dtype, convert = (
            relax.op,
            inputs[0],
            str(inputs[0].ty.dtype),
            super()._convert_operator,
        )

        def reduced(kind: str, value: Any) -> Any:
            inputs[0] = self.bb.normalize(value)
            return self.bb.normalize(convert(kind, inputs, attributes, version))

        if dtype == "bool":
            return op.greater(reduced(name, op.astype(x, "int32")), relax.const(0, "int32"))
        if "float" not in dtype:
            return reduced(name, x)
        infinity = relax.const(-np.inf if name == "ReduceMax" else np.inf, dtype)
        has_other = reduced("ReduceMax", op.astype(op.not_equal(x, infinity), "int32"))
        return op.where(op.greater(has_other, relax.const(0, "int32")), reduced(name, x), infinity)

    def _split(self, inputs: Any, attributes: Any) -> list[Any]:
        """Slices are views, where a split would copy."""
        shape, count = _shape(inputs[0]), attributes["tvm_custom"]["num_outputs"]
        if not shape or not isinstance(inputs[0].ty, relax.TensorType):
            return []
        axis, sizes = attributes.get("axis", 0) % len(shape), attributes.get("split")
        if inputs[1] is not None:
            if not isinstance(inputs[1], tvm.ir.GenericConst):
                return []
            sizes = inputs[1].value.numpy().tolist()
        ends = np.cumsum([0, *(sizes or [-(-shape[axis] // count)] * count)]).clip(max=shape[axis])
        slices = (
            relax.op.strided_slice(inputs[0], [axis], [a], [b]) for a, b in pairwise(ends.tolist())
        )
        return list(map(self.bb.emit, slices))

    def _pairwise(self, name: str, a: Any, b: Any) -> Any:
        result = _PAIRWISE[name](a, b)
        if name != "Sum" and _drops_nan(a):
            result = relax.op.where(relax.op.isnan(a), a, result)
        return self.bb.normalize(result)

    def _layer_norm(self, inputs: Any, attributes: Any) -> Any:
        """TVM's converter takes the axes from the scale's rank, and returns 0 as statistics."""
        op, emit, rank = relax.op, self.bb.emit, len(_shape(inputs[0]))
        dtype = str(inputs[0].ty.dtype)
        wide = "float64" if dtype == "float64" else "float32"
        x = inputs[0] if dtype == wide else emit(op.astype(inputs[0], wide))
        axes = list(range(attributes.get("axis", -1) % rank, rank))
        mean = emit(op.mean(x, axes, keepdims=True))
        centred = emit(op.subtract(x, mean))
        variance = op.mean(op.multiply(centred, centred), axes, keepdims=True)
        deviation = op.sqrt(op.add(variance, relax.const(attributes.get("epsilon", 1e-5), wide)))
        inverse = emit(op.divide(relax.const(1, wide), deviation))
        y = op.multiply(centred, inverse)
        y = op.multiply(y if dtype == wide else op.astype(y, dtype), inputs[1])
        statistics = (op.astype(one, "float32") for one in (mean, inverse))
        return relax.Tuple([y if inputs[2] is None else op.add(y, inputs[2]), *statistics])


def _shape(expr: Any) -> Shape:
    """The shape of a tensor. A Relax shape value counts as a vector."""
    if isinstance(expr.ty, relax.ShapeType):
        return (expr.ty.ndim,)
    return (static_shape(expr) or ()) if isinstance(expr.ty, relax.TensorType) else ()


def _drops_nan(x: Any) -> bool:
    """TVM's max and min return their second argument for a NaN. Custom float32 kernels do not."""
    return str(x.ty.dtype) in ("float16", "float64")


def _is_plain_norm(inputs: Any, attributes: Any) -> bool:
    shape = _shape(inputs[0])
    return (
        attributes["tvm_custom"]["num_outputs"] == 1
        and attributes.get("axis", -1) in (-1, len(shape) - 1)
        and all(one is None or _shape(one) == shape[-1:] for one in list(inputs)[1:])
    )


def _same_padding(image: Any, weights: Any, attributes: Any) -> list[int]:
    sizes, window = _shape(image)[2:], _shape(weights)[2:]
    strides, dilations = (attributes.get(key, [1] * len(sizes)) for key in ("strides", "dilations"))
    totals = [
        max(0, (size - 1) // stride * stride + (extent - 1) * dilation + 1 - size)
        for size, extent, stride, dilation in zip(sizes, window, strides, dilations, strict=True)
    ]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return less + more if attributes["auto_pad"] == b"SAME_UPPER" else more + less
