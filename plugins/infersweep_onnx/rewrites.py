"""Rewrites that change no output: constant folding, and removal of unused computation."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

from infersweep.errors import UnsupportedError
from infersweep.onnx_file import graph_inputs, tensors
from infersweep.serving.tensors import Shapes
from infersweep_onnx import MODEL
from infersweep_onnx.files import name_layers, opset, replace_nodes, rewritten, save
from infersweep_onnx.graphs import control_flow
from infersweep_onnx.unread import drop_unread_work

# These would only hide patterns from a compiler that fuses for itself.
_FUSIONS = ("MatMulAddFusion", "GemmTransposeFusion", "GemmSumFusion", "TransposeOptimizer")
_QDQ_REWRITES = (
    *("WeightBiasQuantization", "QDQPropagationTransformer", "DoubleQDQPairsRemover"),
    *("EnsureUniqueDQForNodeUnit", "ReluQuantRewrite", "ClipQuantRewrite"),
)
_OLDEST_STATIC_OPSET = 13  # TVM reads many older operators as if they were the newer ones


def portable(path: Path, level: str, without: Sequence[str]) -> onnx.ModelProto:
    """Like `rewritten`, but ONNX Runtime does not optimize an fp16 graph.

    It would save the casts to fp32 that this CPU needs, and a GPU would then run them too. Nothing
    is lost, since it makes the same rewrites when it loads the file.
    """
    model = onnx.load(path, load_external_data=False)
    if not any(t.data_type == onnx.TensorProto.FLOAT16 for t in tensors(model)):
        del model
        return rewritten(path, level, without)
    onnx.load_external_data_for_model(model, str(path.parent))
    model.ir_version = max(model.ir_version, 4)
    nodes = []
    for node in model.graph.node:  # later rewrites look for constants in the initializers
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            node.attribute[0].t.name = node.output[0]
            model.graph.initializer.append(node.attribute[0].t)
        else:
            nodes.append(node)
    replace_nodes(model.graph, nodes)
    return model


def folded(path: Path) -> onnx.ModelProto:
    """The model with constants folded, in subgraphs too, and its layers not fused."""
    return portable(path, "ORT_ENABLE_BASIC", without=(*_FUSIONS, "ConstantSharing"))


def make_exact(out: Path, *, model: Path) -> None:
    proto = folded(model / MODEL)
    drop_unread_work(proto)
    name_layers(proto.graph)
    save(proto, out)


def make_static(out: Path, *, model: Path, shapes: Shapes) -> None:
    """Fixes the input shapes, so that far more of the graph folds into constants."""
    proto = onnx.load(model / MODEL)
    graph, real_inputs = proto.graph, graph_inputs(proto.graph)
    inputs = [
        onnx.helper.make_tensor_value_info(v.name, v.type.tensor_type.elem_type, shapes[v.name])
        for v in graph.input
        if v.name in real_inputs
    ]
    del graph.input[:], graph.value_info[:]
    graph.input.extend(inputs)
    proto.ir_version = max(proto.ir_version, 4)  # before 4, weights had to be inputs too
    for output in graph.output:
        output.type.tensor_type.ClearField("shape")
    branching = control_flow(graph)
    with TemporaryDirectory(dir=out) as scratch:
        save(upgraded(proto), Path(scratch))
        del proto, graph
        try:
            static = rewritten(Path(scratch, MODEL), "ORT_ENABLE_BASIC", _FUSIONS + _QDQ_REWRITES)
        except Exception as error:
            if not (branching and "InferenceError" in str(error)):
                raise
            print(error)
            raise UnsupportedError(
                f"The branches of the graph's {branching} depend on the data, and not all fit "
                "these shapes. Run this model with backend=onnxruntime."
            ) from None
    drop_unread_work(static)
    save(static, out)


def upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    if (opset(model) or _OLDEST_STATIC_OPSET) < _OLDEST_STATIC_OPSET:
        # The converter lacks some operators; the old opset may still work.
        with suppress(Exception):
            newer = onnx.version_converter.convert_version(model, _OLDEST_STATIC_OPSET)
            if graph_inputs(newer.graph) == graph_inputs(model.graph):  # it changes a Scan's
                return newer
    return model
