"""Writes the nodes that replace one node, as in `w.Add(x, w.Relu(y))`."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from infersweep.errors import UnsupportedError
from infersweep.serving.tensors import Shape
from infersweep_onnx.files import attributes_of, opset, runner
from infersweep_onnx.unread import inferred_types
from infersweep_tvm.frontend.importer import USE_ANOTHER


class Facts:
    """What is known of a graph's values."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, self.opset = model, opset(model) or 0
        self.stored = {tensor.name: tensor for tensor in model.graph.initializer}
        self.makers = {name: node for node in model.graph.node for name in node.output}

    @cached_property
    def types(self) -> dict[str, Any]:
        return inferred_types(self.model)


class Writer:
    def __init__(self, facts: Facts, node: onnx.NodeProto) -> None:
        self.facts, self.node = facts, node
        self.inputs = [*node.input, *[""] * 9]
        """An optional input that is left out is empty."""
        self._name, self._nodes, self._count = (
            next(filter(None, node.output)),
            list[onnx.NodeProto](),
            0,
        )

    @cached_property
    def settings(self) -> dict[str, Any]:
        return attributes_of(self.node)

    def __getattr__(self, operator: str) -> Callable[..., str]:
        """An input that is no name becomes a constant. A float is a float32."""

        def write(*inputs: Any, **settings: Any) -> str:
            names = [one if isinstance(one, str) else self.constant(one) for one in inputs]
            while not names[-1]:
                names.pop()
            output = self._fresh()
            self._nodes.append(helper.make_node(operator, names, [output], output, **settings))
            return output

        return write

    def constant(self, value: Any) -> str:
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        self.facts.model.graph.initializer.append(
            numpy_helper.from_array(array, name := self._fresh())
        )
        return name

    def inline(self, body: onnx.GraphProto, arguments: Sequence[str]) -> list[str]:
        """Writes a copy of a subgraph's nodes, and returns its outputs."""
        names = {value.name: given for value, given in zip(body.input, arguments, strict=True)}
        names |= {one.name: self.constant(numpy_helper.to_array(one)) for one in body.initializer}
        for node in body.node:
            inputs = [names.get(name, name) for name in node.input]
            names |= {name: self._fresh() for name in node.output if name}
            outputs = [names.get(name, "") for name in node.output]
            self._nodes.append(helper.make_node(node.op_type, inputs, outputs, domain=node.domain))
            self._nodes[-1].attribute.extend(node.attribute)
        return [names.get(value.name, value.name) for value in body.output]

    def by_onnx_runtime(self, *inputs: NDArray[Any] | None, **changes: Any) -> NDArray[Any]:
        """What this node gives for other inputs. A rule learns its exact meaning from that."""
        names = [f"input{n}" if array is not None else "" for n, array in enumerate(inputs)]
        settings = {
            key: value for key, value in (self.settings | changes).items() if value is not None
        }
        node = helper.make_node(self.node.op_type, names, ["y"], **settings)
        stored = [
            numpy_helper.from_array(a, n)
            for n, a in zip(names, inputs, strict=True)
            if a is not None
        ]
        graph = helper.make_graph([node], "one", [], [onnx.ValueInfoProto(name="y")], stored)
        model = self.facts.model
        alone = helper.make_model(
            graph, opset_imports=model.opset_import, ir_version=model.ir_version
        )
        return runner(alone, threads=1)({})["y"]

    def value(self, name: str) -> NDArray[Any] | None:
        stored = self.facts.stored.get(name)
        return None if stored is None else numpy_helper.to_array(stored)

    def shape(self, name: str) -> Shape:
        known = self.facts.types.get(name)
        if not (
            known
            and known.HasField("shape")
            and all(d.HasField("dim_value") for d in known.shape.dim)
        ):
            raise self.unsupported("at a shape that cannot be inferred")
        return tuple(dim.dim_value for dim in known.shape.dim)

    def dtype(self, name: str) -> Any:
        return helper.tensor_dtype_to_np_dtype(self.facts.types[name].elem_type)

    def reduced(self, operator: str, value: str, axes: Sequence[int], keepdims: int = 1) -> str:
        """A reduction, whose axes moved from an attribute to an input in opset 18."""
        write = getattr(self, operator)
        if self.facts.opset >= (13 if operator == "ReduceSum" else 18):
            return str(write(value, list(axes), keepdims=keepdims))
        return str(write(value, axes=list(axes), keepdims=keepdims))

    def unsupported(self, how: str) -> UnsupportedError:
        return UnsupportedError(f"TVM does not support {self.node.op_type} {how}. {USE_ANOTHER}")

    def giving(self, results: str | Sequence[str]) -> list[onnx.NodeProto]:
        """The new nodes, with these results under the old node's output names."""
        pairs = zip(
            [results] if isinstance(results, str) else results, self.node.output, strict=False
        )
        return self._nodes + [
            helper.make_node("Identity", [new], [old]) for new, old in pairs if old
        ]

    def _fresh(self) -> str:
        self._count += 1
        return f"{self._name}/part{self._count}"


Rule = Callable[[Writer], str | Sequence[str] | None]
"""Returns the results, or None to leave the node as it is."""
