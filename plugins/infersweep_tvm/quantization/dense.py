"""Quantizes the weights of dense layers. Their inputs are quantized as the model runs.

Channels of very different sizes would waste an input's 8 bits. So with calibration examples each
channel is first centred and scaled, and the weights and the bias undo that, as in SmoothQuant.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from onnx.helper import make_node

from infersweep_onnx.files import attributes_of
from infersweep_onnx.statistics import Channels
from infersweep_tvm.kernels.integers import MOST_DEPTH
from infersweep_tvm.quantization.layers import Array, Editor, rounded_weights

_NARROWEST = 16


def quantize_dense(editor: Editor, statistics: Mapping[str, Channels], words: int) -> int:
    """Returns the number of layers that it quantized."""
    by_input = defaultdict(list)
    for node in editor.layers("MatMul", "Gemm"):
        dims, settings = editor.stored[node.input[1]].dims, attributes_of(node)
        is_plain = (
            not settings.get("transA") and settings.get("alpha", 1) == settings.get("beta", 1) == 1
        )
        fits = len(dims) == 2 and min(dims) >= _NARROWEST
        if is_plain and fits and dims[settings.get("transB", 0)] <= MOST_DEPTH:
            by_input[node.input[0]].append(node)
    for value, nodes in by_input.items():
        weights = [editor.array(node.input[1]) for node in nodes]
        weights = [
            w.T if attributes_of(n).get("transB") else w
            for n, w in zip(nodes, weights, strict=True)
        ]
        smoothing, source, before = (
            value in statistics and _smoothing(statistics[value], weights),
            value,
            [],
        )
        if smoothing:
            (centres, sizes), source = smoothing, f"{value}/smoothed"
            factors = editor.constant(f"{source}/factors", 1 / sizes)
            offsets = editor.constant(f"{source}/offsets", -centres / sizes)
            before = [
                make_node("Mul", [value, factors], [f"{source}/scaled"]),
                make_node("Add", [f"{source}/scaled", offsets], [source]),
            ]
        for node, matrix in zip(nodes, weights, strict=True):
            name, terms = node.output[0], list(filter(None, node.input[2:]))
            if smoothing:
                terms.insert(0, editor.constant(f"{name}/centres", centres @ matrix))
                matrix = matrix * sizes[:, None]
            values, scales = rounded_weights(matrix[None], words)
            results = [*(f"{name}/sum{n}" for n in range(len(terms))), name]
            layer = [
                editor.dequantized(f"{name}/weights", values[0], scales, axis=1),
                make_node("MatMul", [source, f"{name}/weights"], results[:1], node.name),
                *(
                    make_node("Add", [results[n], term], [results[n + 1]])
                    for n, term in enumerate(terms)
                ),
            ]
            editor.replace(node, before + layer)
            before = []
    return sum(map(len, by_input.values()))


def _smoothing(seen: Channels, weights: list[Array]) -> tuple[Array, Array] | None:
    """Each channel's centre, and what to divide it by, so that it shares its size with weights."""
    centres = seen.mean.mean(0)
    spreads = np.sqrt(np.maximum(seen.square.mean(0) - centres**2, 0))
    strengths = np.sqrt(np.mean([np.einsum("ij,ij->i", w, w) / w.shape[1] for w in weights], 0))
    if not (np.median(spreads) > 0 and np.median(strengths) > 0):
        return None
    # A channel that was quiet in calibration may not be later, so none is enlarged much.
    spreads, strengths = (np.maximum(one / np.median(one), 0.5) for one in (spreads, strengths))
    return centres, np.sqrt(spreads / strengths)
