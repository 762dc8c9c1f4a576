"""Per-operator times from ONNX Runtime's profiler."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from infersweep.backend import OperatorTime
from infersweep.serving.tensors import Arrays, feed_for
from infersweep_onnxruntime.session import OnnxRuntimeSession

_CALLS = 20  # a trace grows with every call, so this is a count and not a time


def profile(folder: Path, threads: int, inputs: Arrays, seconds: float) -> list[OperatorTime]:
    with TemporaryDirectory() as scratch:
        session = OnnxRuntimeSession(folder, threads, trace=Path(scratch, "trace"))
        for _ in range(_CALLS):
            session.run(feed_for(session.inputs, inputs))
        events = json.loads(Path(session.session.end_profiling()).read_bytes())
    times = defaultdict(list)
    for event in events:
        if (name := event["name"].removesuffix("_kernel_time")) != event["name"]:
            times[name, event["args"]["op_name"]].append(event["dur"] / 1e6)
    return [
        OperatorTime(*key, median(durations) * len(durations) / _CALLS)
        for key, durations in times.items()
    ]
