"""Finds the range of each activation, one example at a time, so that memory stays flat."""

import json
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
from onnxruntime.quantization import CalibrationMethod
from onnxruntime.quantization import calibrate as library

from infersweep.bench.search import feeds
from infersweep.onnx_file import read_onnx
from infersweep.serving.tensors import Arrays
from infersweep.workers.isolation import report_progress
from infersweep_onnx import MODEL
from infersweep_onnx.files import opset, replace_nodes, rewritten, save
from infersweep_onnxruntime.outliers import tame_outliers

RANGES, OPERATORS = "ranges.json", "operators.json"
PRODUCTS = ("MatMul", "Gemm")
"""A transformer quantizes only these: int8 would ruin its norms, activations and mask."""
_CONVOLUTIONAL = (
    *(
        "Conv",
        "Add",
        "Mul",
        "Relu",
        "Clip",
        "Concat",
        "MaxPool",
        "AveragePool",
        "GlobalAveragePool",
    ),
    *("Reshape", "Transpose", "Split", "Resize", *PRODUCTS),
)
_METHODS = {"minmax": "MinMax", "entropy": "Entropy", "percentile": "Percentile"}
_PER_CHANNEL_OPSET = 13
_HISTOGRAMS = {"num_bins": 1024, "num_quantized_bins": 256, "symmetric": False}


def calibrate(
    out: Path,
    *,
    model: Path,
    calibration: Path,
    method: str | None,
    operators: Sequence[str] | None,
) -> None:
    """Writes the graph that will be quantized, and its activation ranges."""
    graph = rewritten(model / MODEL, "ORT_ENABLE_BASIC", without=["MatMulAddFusion"])  # folds norms
    if (opset(graph) or _PER_CHANNEL_OPSET) < _PER_CHANNEL_OPSET:
        graph = onnx.version_converter.convert_version(graph, _PER_CHANNEL_OPSET)
    header = read_onnx(model / MODEL)
    operators = operators or (_CONVOLUTIONAL if header.is_convolutional else PRODUCTS)
    if set(operators) <= set(PRODUCTS):
        tame_outliers(graph.graph, keep_float=())
        _isolate_quantized_inputs(graph.graph, operators)
    (out / OPERATORS).write_text(json.dumps(operators))
    save(graph, out)
    del graph
    with TemporaryDirectory(dir=out) as scratch:
        calibrator = library.create_calibrator(
            out / MODEL,
            list(operators),
            str(Path(scratch, MODEL)),
            CalibrationMethod[_METHODS[method or "minmax"]],
            use_external_data_format=(out / f"{MODEL}.data").exists(),
            extra_options=_HISTOGRAMS,
        )
        total = len(list(calibration.iterdir()))
        for number, feed in enumerate(feeds(calibration, header.inputs)):
            calibrator.collect_data(_SingleFeedReader(feed))
            if number % 16 == 0:
                report_progress("calibrating", number, total)
        library.save_tensors_data(calibrator.compute_data(), out / RANGES)


def _isolate_quantized_inputs(graph: onnx.GraphProto, operators: Sequence[str]) -> None:
    """Puts an Identity before each quantized input, so that a residual keeps the float value.

    The quantizer would otherwise round the value for all its consumers.
    """
    weights, nodes, branched = {tensor.name for tensor in graph.initializer}, [], set()
    for node in graph.node:
        if node.op_type in operators and node.input[1] in weights:
            value, node.input[0] = node.input[0], f"{node.input[0]}/rounded"
            if value not in branched:
                branched.add(value)
                nodes.append(onnx.helper.make_node("Identity", [value], node.input[:1]))
        nodes.append(node)
    replace_nodes(graph, nodes)


class _SingleFeedReader:
    """Holds one example.

    With more, ONNX Runtime keeps all their activations, and needs them to have the same length.
    """

    def __init__(self, feed: Arrays) -> None:
        self.feeds = [feed]

    def get_next(self) -> Arrays | None:
        return self.feeds.pop() if self.feeds else None
