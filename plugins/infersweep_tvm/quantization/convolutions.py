"""Quantizes convolutions statically, with their inputs and residuals kept in 8 bits."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx.helper import make_node

from infersweep_onnx.files import attributes_of
from infersweep_onnx.statistics import Channels
from infersweep_tvm.quantization.layers import Array, Editor, rounded_weights

Statistics = Mapping[str, Channels]
_EQUALISING = 0.3
"""The power to which channels' sizes are evened out. At 1, unseen images would often be clipped."""
_CLIPPING_WEIGHT = 30
"""A channel's peak has neighbours that are clipped too, and their errors all have one sign."""
_FEWEST_FILTERS = 8


def convolutions_of(editor: Editor, statistics: Statistics) -> list[onnx.NodeProto]:
    """Those that int8 makes faster. A depthwise one has too few products for each value."""

    def gains(node: onnx.NodeProto) -> bool:
        filters, channels, *_ = editor.stored[node.input[1]].dims
        return channels > 1 and filters >= _FEWEST_FILTERS * attributes_of(node).get("group", 1)

    known = (n for n in editor.layers("Conv") if editor.stored.keys() >= {*n.input[1:]})
    return [node for node in known if node.input[0] in statistics and gains(node)]


def quantize_convolutions(editor: Editor, statistics: Statistics, words: int) -> int:
    """Returns the number of layers that it quantized."""
    nodes = convolutions_of(editor, statistics)
    convolved, sizes = {node.output[0] for node in nodes}, dict[str, Array]()
    for name in dict.fromkeys(node.input[0] for node in nodes):
        seen, maker = statistics[name], editor.makers.get(name, onnx.NodeProto())
        is_pooled = maker.op_type == "MaxPool" and len(editor.readers[maker.input[0]]) == 1
        if not is_pooled and convolved >= {one.output[0] for one in editor.readers[name]}:
            sizes[name] = _equalising(seen)
            seen = seen._replace(low=seen.low / sizes[name], high=seen.high / sizes[name])
        rank = len(editor.stored[next(n for n in nodes if n.input[0] == name).input[1]].dims)
        factors = (1 / sizes[name]).reshape(-1, *[1] * (rank - 2)) if name in sizes else None
        for value in [name, *maker.input[:1] * is_pooled]:  # a pool keeps its input's scale
            _store_in_bytes(editor, value, seen, factors)
    for (
        node
    ) in editor.graph.node:  # of two layers that are added, the kernel of one reads the other
        is_shortcut = node.op_type == "Add" and convolved.issuperset(node.input)
        if is_shortcut and node.input[0] in statistics:
            _store_in_bytes(editor, node.input[0], statistics[node.input[0]], None)
    for node in nodes:
        _quantize(editor, node, statistics[node.input[0]], sizes.get(node.input[0]), words)
    return len(nodes)


def _equalising(seen: Channels) -> Array:
    """What to divide each channel by, so that small ones get more levels. The weights undo it."""
    peaks = np.maximum(seen.high, -seen.low).max(0)
    return np.asarray(np.maximum(peaks / (peaks.max() or 1), 1 / 16) ** _EQUALISING)


def _quantize(
    editor: Editor, node: onnx.NodeProto, seen: Channels, sizes: Array | None, words: int
) -> None:
    weights, name = editor.array(node.input[1]), node.output[0]
    filters, channels, *_ = weights.shape

    def by_filter(values: Array) -> Array:
        groups = values.reshape(-1, channels)
        return np.repeat(groups, filters // len(groups), 0).T

    runs, means = weights.reshape(filters, channels, -1).T, seen.mean.mean(0)
    if sizes is not None:
        runs, means = runs * by_filter(sizes), means / sizes
    values, scales = rounded_weights(runs, words)
    # Rounding shifts each output by the errors times the inputs' means. The bias takes that back.
    bias = ((runs - values * scales).sum(0) * by_filter(means)).sum(0)
    bias += editor.array(node.input[2]) if node.input[2:] else 0
    dequantize = editor.dequantized(f"{name}/weights", values.T.reshape(weights.shape), scales, 0)
    node.input[1:] = dequantize.output[0], editor.constant(f"{name}/bias", bias)
    editor.replace(node, [dequantize, node])


def _store_in_bytes(editor: Editor, name: str, seen: Channels, factors: Array | None) -> None:
    if name in editor.renamed:
        return
    low, high = _range_of(seen)
    step, source, nodes = (high - low) / 255 or 1.0, name, []
    scale = editor.constant(f"{name}/scale", np.float32(step))
    zero = editor.constant(f"{name}/zero", np.uint8(round(-low / step)))
    if factors is not None:
        source = f"{name}/equalised"
        nodes.append(make_node("Mul", [name, editor.constant(f"{source}/by", factors)], [source]))
    nodes.append(make_node("QuantizeLinear", [source, scale, zero], [f"{name}/bytes"]))
    nodes.append(make_node("DequantizeLinear", [f"{name}/bytes", scale, zero], [f"{name}/rounded"]))
    editor.renamed[name] = nodes


def _range_of(seen: Channels) -> tuple[float, float]:
    """The range with the least squared error, from rounding and clipping together."""
    low, high = min(0, float(seen.low.min())), max(0, float(seen.high.max()))

    def error(ends: tuple[float, float]) -> float:
        beyond = (ends[0] - seen.low).clip(0), (seen.high - ends[1]).clip(0)
        clipping = _CLIPPING_WEIGHT * sum(np.square(one).sum() for one in beyond)
        return float(((ends[1] - ends[0]) / 255) ** 2 / 12 * seen.nonzero.sum() + clipping)

    shares = np.linspace(1, 0.2, 17)
    low, high = min(((low, high * share) for share in shares), key=error)
    return min(((low * share, high) for share in shares), key=error)
