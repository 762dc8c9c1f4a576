"""Weights and arithmetic in fp16, between fp32 inputs and outputs."""

from pathlib import Path

import onnx
from onnxruntime.transformers.onnx_model import OnnxModel

from infersweep.errors import UnsupportedError
from infersweep.lossy import halved_only
from infersweep.machine import Cpu
from infersweep.steps import Facts
from infersweep_onnx import MODEL
from infersweep_onnx.files import rewritten, save

_HEAVY = ("MatMul", "Gemm", "Conv", "Attention")


def halve(out: Path, *, model: Path, cpu: Cpu | None) -> Facts:
    """`cpu` is None if a GPU is to run it."""
    graph = OnnxModel(onnx.load(model / MODEL))
    graph.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    graph.topological_sort()
    if not _halves(graph.model):
        raise UnsupportedError("Nothing to halve: the graph has no fp32 weights.")
    save(graph.model, out)
    if not cpu:
        return Facts()
    # Where the CPU has no fp16 kernel, the runtime casts the weights back as it loads them.
    as_run = rewritten(out / MODEL, "ORT_ENABLE_BASIC")
    halves = _halves(as_run)
    heavy = (node for node in as_run.graph.node if node.op_type in _HEAVY)
    is_native = cpu.computes_in("fp16") and any(halves & set(node.input) for node in heavy)
    return Facts(notes=() if is_native else (halved_only("ONNX Runtime", "fp16"),))


def _halves(model: onnx.ModelProto) -> set[str]:
    constants = {n.output[0]: n.attribute[0].t for n in model.graph.node if n.op_type == "Constant"}
    weights = constants | {tensor.name: tensor for tensor in model.graph.initializer}
    return {name for name, t in weights.items() if t.data_type == onnx.TensorProto.FLOAT16}
