"""Converts weights and arithmetic to fp16. Inputs and outputs stay fp32."""

from pathlib import Path

import onnx
from onnxruntime.transformers.onnx_model import OnnxModel

from infersweep.backend import Cpu
from infersweep.backend.recipes import storage_only_note
from infersweep.errors import UnsupportedError
from infersweep.onnx_file import all_nodes
from infersweep.steps import Facts
from infersweep_onnx import MODEL
from infersweep_onnx.files import rewritten, save
from infersweep_onnx.graphs import all_weights

_HEAVY = ("MatMul", "Gemm", "Conv", "Attention")


def to_fp16(out: Path, *, model: Path, cpu: Cpu | None) -> Facts:
    """`cpu` is None if the model will run on a GPU."""
    graph = OnnxModel(onnx.load(model / MODEL))
    graph.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    graph.topological_sort()
    if not _fp16_weights(graph.model):
        raise UnsupportedError("Nothing to convert to fp16: the graph has no fp32 weights.")
    save(graph.model, out)
    if not cpu:
        return Facts()
    # Where the CPU has no fp16 kernel, the runtime casts the weights back as it loads them.
    as_run = rewritten(out / MODEL, "ORT_ENABLE_BASIC")
    weights16 = _fp16_weights(as_run)
    heavy = (node for node in all_nodes(as_run.graph) if node.op_type in _HEAVY)
    is_native = cpu.computes_in("fp16") and any(weights16 & set(node.input) for node in heavy)
    return Facts(notes=() if is_native else (storage_only_note("ONNX Runtime", "fp16"),))


def _fp16_weights(model: onnx.ModelProto) -> set[str]:
    nodes = all_nodes(model.graph)
    constants = {n.output[0]: n.attribute[0].t for n in nodes if n.op_type == "Constant"}
    weights = constants | all_weights(model.graph)
    return {name for name, t in weights.items() if t.data_type == onnx.TensorProto.FLOAT16}
