"""Puts ONNX models into artifacts, and has ONNX Runtime rewrite them."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import onnxruntime

from infersweep.backend import Source
from infersweep.errors import UnsupportedError
from infersweep.onnx_file import graph_inputs, tensors, unzip_maps
from infersweep.serving.tensors import Arrays, feed_for
from infersweep_onnx import MODEL

OLDEST_OPSET = 7
PROTOBUF_LIMIT = 2_000_000_000


def adopt(out: Path, *, source: Source) -> None:
    """Copies the user's ONNX file into the artifact, as MODEL."""
    with TemporaryDirectory(dir=out) as scratch:
        for file in source.files:  # copied, because onnx refuses linked weight files
            copy = Path(scratch, file.relative_to(source.path.parent))
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        model = onnx.load(Path(scratch, source.path.name), format="protobuf")
    _check_versions(model)
    unzip_maps(model.graph)
    name_layers(model.graph)
    save(model, out)


def name_layers(graph: onnx.GraphProto) -> None:
    """Names unnamed nodes, so that a search can rank them and keep_float can refer to them."""
    taken = {node.name for node in graph.node}
    for node in graph.node:
        if not node.name:
            output = next(filter(None, node.output))
            node.name = f"{output}/{node.op_type}" if output in taken else output


def save(model: onnx.ModelProto, folder: Path) -> None:
    """Saves one file, or two if the weights exceed protobuf's size limit."""
    large = sum(tensor.ByteSize() for tensor in tensors(model)) > PROTOBUF_LIMIT
    onnx.save(model, folder / MODEL, save_as_external_data=large, location=f"{MODEL}.data")


def rewritten(path: Path, level: str, without: Sequence[str] = ()) -> onnx.ModelProto:
    """The graph that ONNX Runtime would run at a GraphOptimizationLevel."""
    with TemporaryDirectory() as scratch:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
        options.optimized_model_filepath = str(Path(scratch, MODEL))
        options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", "weights"
        )
        options.add_session_config_entry("session.disable_prepacking", "1")
        onnxruntime.InferenceSession(
            path, options, ["CPUExecutionProvider"], disabled_optimizers=list(without)
        )
        return onnx.load(Path(scratch, MODEL))


def runner(model: onnx.ModelProto, threads: int = 0) -> Callable[[Arrays], Arrays]:
    """Runs a graph for a build step. Rounding to 8 bits is done in float, so on any CPU alike."""
    options, inputs = onnxruntime.SessionOptions(), graph_inputs(model.graph)
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    with TemporaryDirectory() as scratch:
        save(model, Path(scratch))
        session = onnxruntime.InferenceSession(
            Path(scratch, MODEL), options, ["CPUExecutionProvider"]
        )
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(names, feed_for(inputs, feed)), strict=True))


def replace_nodes(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> None:
    copies = onnx.GraphProto(node=nodes)  # some nodes belong to the list that is cleared next
    del graph.node[:]
    graph.node.extend(copies.node)


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {one.name: onnx.helper.get_attribute_value(one) for one in node.attribute}


def opset(model: onnx.ModelProto) -> int | None:
    return next((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), None)


def _check_versions(model: onnx.ModelProto) -> None:
    version = opset(model) or OLDEST_OPSET
    runtime = f"ONNX Runtime {onnxruntime.__version__}"
    if version < OLDEST_OPSET:
        raise UnsupportedError(
            f"The file has opset {version}, and {runtime} needs {OLDEST_OPSET} or later. Export "
            "it again, or convert it with onnx.version_converter."
        )
    if not _runtime_loads(model.ir_version, version):
        ir = next(v for v in range(model.ir_version, 0, -1) if _runtime_loads(v, OLDEST_OPSET))
        newest = next(v for v in range(version, 0, -1) if _runtime_loads(ir, v))
        raise UnsupportedError(
            f"The file has IR version {model.ir_version} and opset {version}, and {runtime} "
            f"needs IR version {ir} and opset {newest}, or older. Export it again with those, or "
            "upgrade: pip install --upgrade onnxruntime"
        )


def _runtime_loads(ir_version: int, opset_version: int) -> bool:
    """ONNX Runtime does not publish its limits, so this tries a model of one node."""
    model = onnx.parser.parse_model(
        f'<ir_version: {ir_version}, opset_import: ["": {opset_version}]>'
        "probe (float[1] x) => (float[1] y) { y = Add(x, x) }"
    )
    try:
        onnxruntime.InferenceSession(model.SerializeToString(), None, ["CPUExecutionProvider"])
    except Exception:
        return False
    return True
