"""Unrolls a Scan over its fixed length."""

import numpy as np

from infersweep.onnx_file import subgraphs
from infersweep_tvm.frontend.expansions.writer import Writer

LONGEST = 512
"""The most steps that are unrolled. Each adds to the time to compile."""


def unrolled(w: Writer) -> list[str]:
    if w.facts.opset < 9:
        raise w.unsupported("before opset 9")
    body, count = w.settings["body"], w.settings["num_scan_inputs"]
    states, scanned = list(w.node.input[:-count]), w.node.input[-count:]
    length = w.shape(scanned[0])[0]
    is_plain = not any(any(value) for key, value in w.settings.items() if key.startswith("scan_"))
    if not (is_plain and 0 < length <= LONGEST) or any(map(subgraphs, body.node)):
        raise w.unsupported(f"along another axis, backwards, nested, or over {LONGEST} steps")
    steps = []
    for step in range(length):
        results = w.inline(body, [*states, *(w.Gather(name, np.int64(step)) for name in scanned)])
        states = results[: len(states)]
        steps.append([w.Unsqueeze(name, [0]) for name in results[len(states) :]])
    return [*states, *(w.Concat(*parts, axis=0) for parts in zip(*steps, strict=True))]
