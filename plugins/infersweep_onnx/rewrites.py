"""Rewrites that change no output: fold constants, and drop unread work."""

from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

from infersweep.onnx_file import graph_inputs
from infersweep.serving.tensors import Shapes
from infersweep_onnx import MODEL
from infersweep_onnx.files import rewritten, save
from infersweep_onnx.unread import drop_unread_work

# These would only hide patterns from a compiler that fuses for itself.
_FUSIONS = ("MatMulAddFusion", "GemmTransposeFusion", "GemmSumFusion", "TransposeOptimizer")


def make_exact(out: Path, *, model: Path) -> None:
    folded = rewritten(model / MODEL, "ORT_ENABLE_BASIC", without=(*_FUSIONS, "ConstantSharing"))
    drop_unread_work(folded)
    for node in folded.graph.node:  # so that quantization.keep_float can name any layer
        node.name = node.name or node.output[0]
    save(folded, out)


def make_static(out: Path, *, model: Path, shapes: Shapes) -> None:
    """With the inputs' shapes fixed, far more is constant."""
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
    with TemporaryDirectory(dir=out) as scratch:
        save(proto, Path(scratch))
        del proto, graph
        folded = rewritten(Path(scratch, MODEL), "ORT_ENABLE_BASIC", without=_FUSIONS)
    drop_unread_work(folded)
    save(folded, out)
