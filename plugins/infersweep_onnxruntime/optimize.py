"""Optimum's optimization levels, through the ONNX Runtime tools that Optimum itself calls."""

from pathlib import Path

from onnxruntime.transformers.fusion_options import FusionOptions
from onnxruntime.transformers.optimizer import optimize_by_fusion

from infersweep.backend import Cpu, Source
from infersweep.steps import Facts
from infersweep_onnx import MODEL
from infersweep_onnx.files import save
from infersweep_onnx.rewrites import portable

_RUNTIME_LEVELS = {
    "O1": "ORT_ENABLE_BASIC",
    "O2": "ORT_ENABLE_EXTENDED",
    "O3": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
# These would hide the patterns that the transformer fusions look for.
_EARLY_FUSIONS = (
    "MatMulScaleFusion",
    "MatMulAddFusion",
    "MatmulTransposeFusion",
    "GemmActivationFusion",
    "BiasSoftmaxFusion",
)


def optimize(out: Path, *, model: Path, level: str, source: Source, cpu: Cpu | None) -> Facts:
    """`cpu` is part of the cache key because level 99 lays weights out for its vector width.

    `cpu` is None if the model will run on a GPU. ONNX Runtime's extended rewrites would create
    CPU-only operators here, so they are left until the GPU session loads the file.
    """
    without = ["ConstantSharing", *(_EARLY_FUSIONS if level != "O1" else ())]
    graph = portable(model / MODEL, _RUNTIME_LEVELS[level if cpu else "O1"], without)
    if level != "O1" and any(node.op_type == "Softmax" for node in graph.graph.node):
        family = "vit" if source.task.startswith("image-") else "bert"
        options = FusionOptions(family)
        options.enable_embed_layer_norm = False
        options.enable_gelu_approximation = level == "O3"
        config = source.config  # with 0, the fusions read the sizes from the graph
        heads = config.get("num_attention_heads") or config.get("n_heads") or 0
        width = config.get("hidden_size") or config.get("dim") or 0
        sizes = (heads, width) if isinstance(heads, int) else (0, 0)
        graph = optimize_by_fusion(graph, family, *sizes, options).model
    save(graph, out)
    if not cpu or not any(node.domain == "com.microsoft.nchwc" for node in graph.graph.node):
        return Facts()
    is_wide = "avx512f" in cpu.instruction_sets
    return Facts(cpu_needs=(cpu.architecture, "avx512f" if is_wide else "no avx512f"))
