"""Steps around the converter: rewrite operators that it rejects or misreads, and add the gears."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from infersweep.cache import link_files
from infersweep.onnx_file import graph_inputs
from infersweep.serving.tensors import Shapes
from infersweep_onnx import MODEL
from infersweep_onnx.files import replace_nodes, save
from infersweep_onnx.narrowing import require_32_bits


def make_convertible(out: Path, *, model: Path) -> None:
    proto = onnx.load(model / MODEL)
    graph = proto.graph
    require_32_bits(graph, "MindSpore Lite")
    replace_nodes(graph, [new for node in graph.node for new in _equivalent_nodes(node, graph)])
    save(proto, out)
    about = {
        "inputs": {name: spec.dtype for name, spec in graph_inputs(graph).items()},
        "outputs": [output.name for output in graph.output],
    }
    (out / "model.json").write_text(json.dumps(about))


def _equivalent_nodes(node: onnx.NodeProto, graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    attributes = {attribute.name: attribute for attribute in node.attribute}

    def step(kind: str, *inputs: str, name: str = "", **settings: float) -> onnx.NodeProto:
        output = f"{node.output[0]}/{name}" if name else node.output[0]
        return helper.make_node(kind, inputs, [output], f"{output}/{kind}", **settings)  # type: ignore[arg-type]

    def constant(name: str, value: float) -> str:
        tensor = numpy_helper.from_array(np.array([value], np.float32), f"{node.output[0]}/{name}")
        graph.initializer.append(tensor)
        return tensor.name

    is_to_bool = node.op_type == "Cast" and attributes["to"].i == onnx.TensorProto.BOOL
    if is_to_bool and any(value.name == node.input[0] for value in graph.input):
        # It casts no integer to a boolean, as a mask needs, and it merges two casts in a row.
        yield (floats := step("Cast", node.input[0], name="floats", to=onnx.TensorProto.FLOAT))
        yield (sizes := step("Abs", *floats.output, name="sizes"))
        node.input[0] = sizes.output[0]
    if node.op_type == "HardSwish":
        yield (gate := step("HardSigmoid", node.input[0], name="gate", alpha=1 / 6))
        yield step("Mul", node.input[0], gate.output[0])
        return
    if node.op_type == "HardSigmoid":  # MindSpore Lite ignores alpha and always uses 1/6
        alpha = attributes["alpha"].f if "alpha" in attributes else 0.2
        beta = attributes["beta"].f if "beta" in attributes else 0.5
        if not np.allclose([alpha, beta], [1 / 6, 0.5]):
            yield (
                scaled := step("Mul", node.input[0], constant("slope", 6 * alpha), name="scaled")
            )
            yield (
                moved := step("Add", *scaled.output, constant("shift", 6 * beta - 3), name="moved")
            )
            yield step("HardSigmoid", *moved.output, alpha=1 / 6)
            return
    if node.op_type in ("Conv", "ConvTranspose"):  # the converter lacks ONNX's defaults
        weights = next((t.dims[2:] for t in graph.initializer if t.name == node.input[1]), ())
        kernel = list(attributes["kernel_shape"].ints if "kernel_shape" in attributes else weights)
        defaults = {
            "kernel_shape": kernel,
            "strides": [1] * len(kernel),
            "dilations": [1] * len(kernel),
        }
        for name in defaults.keys() - attributes.keys() if kernel else ():
            node.attribute.append(helper.make_attribute(name, defaults[name]))
    dilations = attributes.get("dilations")
    if node.op_type.endswith("Pool") and dilations and set(dilations.ints) == {1}:
        node.attribute.remove(dilations)
    yield node


def add_gears(out: Path, *, model: Path, gears: Sequence[Shapes]) -> None:
    link_files(model, out)
    (out / "gears.json").write_text(json.dumps(gears))
