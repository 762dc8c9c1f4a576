"""The step that quantizes a model for this CPU's kernels."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import onnx

from infersweep.backend import Cpu
from infersweep.bench.search import Evaluator
from infersweep.errors import UnsupportedError, suggest
from infersweep.onnx_file import read_onnx
from infersweep.steps import Facts
from infersweep_onnx import MODEL
from infersweep_onnx.files import runner, save
from infersweep_onnx.rewrites import upgraded
from infersweep_onnx.sensitivity import rank_layers
from infersweep_onnx.statistics import read_statistics, spread
from infersweep_onnx.tables import quantize_tables
from infersweep_tvm.quantization.convolutions import quantize_convolutions
from infersweep_tvm.quantization.dense import quantize_dense
from infersweep_tvm.quantization.layers import Editor
from infersweep_tvm.target import processor_of, runnable_target

_DENSE_WORDS, _CONVOLUTION_WORDS = 4, 2
"""How many words AVX2 adds in 16 bits. More is faster, and leaves the weights fewer levels."""
_EXAMPLES_TO_JUDGE, _EXAMPLES_TO_RANK = 64, 8


def quantize(
    out: Path,
    *,
    model: Path,
    statistics: Path | None,
    keep_float: Sequence[str],
    mcpu: str | None,
    cpu: Cpu,
    calibration: Path | None = None,
    evaluator: Evaluator | None = None,
) -> Facts:
    """With `calibration` and `evaluator` it takes convolutions too, as far as the goal allows."""
    seen = read_statistics(statistics) if statistics else {}
    in_pairs = processor_of(runnable_target(mcpu, cpu), 1).dot == "pairs"

    def quantized(kept: Collection[str]) -> tuple[onnx.ModelProto, int]:
        proto = upgraded(onnx.load(model / MODEL))
        names = [node.name for node in proto.graph.node]
        for name in set(kept) - set(names):
            raise UnsupportedError(f"The graph has no layer {name}. {suggest(name, names)}")
        tables, editor = quantize_tables(proto.graph, kept), Editor(proto.graph, kept)
        layers = quantize_dense(editor, seen, _DENSE_WORDS * in_pairs)
        if calibration:
            layers += quantize_convolutions(editor, seen, _CONVOLUTION_WORDS * in_pairs)
        editor.finish()
        return proto, tables + layers

    harmful = []
    if calibration and evaluator and read_onnx(model / MODEL).is_convolutional:
        harmful = _harmful(
            model, lambda more: quantized([*keep_float, *more])[0], calibration, evaluator
        )
    proto, count = quantized([*keep_float, *harmful])
    if not count:
        what = "keeps to the goal in int8" if harmful else "int8 speeds up"
        raise UnsupportedError(f"Nothing to quantize: the graph has no fp32 layer that {what}.")
    save(proto, out)
    note = f"TVM's static_int8 left {len(harmful)} layers in float, where int8 would miss the goal."
    return Facts(metrics={"layers_quantized": count}, notes=(note,) * bool(harmful))


def _harmful(
    model: Path,
    without: Callable[[list[str]], onnx.ModelProto],
    calibration: Path,
    evaluator: Evaluator,
) -> list[str]:
    """The fewest layers to keep in float, the most harmful first, for the goal to be likely met."""
    feeds, threads = list(spread(calibration, _EXAMPLES_TO_JUDGE)), len(evaluator.target.cores)
    exact = list(map(runner(onnx.load(model / MODEL), threads), feeds))

    def meets_goal(kept: list[str]) -> bool:
        outputs = map(runner(without(kept), threads), feeds)
        return evaluator.allows([*zip(outputs, exact, strict=True)])

    if meets_goal([]):
        return []
    few, loss = feeds[:_EXAMPLES_TO_RANK], evaluator.task.expected_loss
    ranked = list(rank_layers(model, ["Conv", "MatMul"], few, loss, threads))
    return ranked[: bisect_left(range(len(ranked)), True, 1, key=lambda n: meets_goal(ranked[:n]))]
