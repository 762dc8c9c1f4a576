"""Per-operator times from PyTorch's profiler."""

from pathlib import Path

import torch

from infersweep.backend import OperatorTime
from infersweep.serving.tensors import Arrays, feed_for, format_shape
from infersweep.serving.timing import time_calls
from infersweep_pytorch.session import PyTorchSession

_CALLS = 5  # reading a trace takes far longer than making it


def profile(folder: Path, threads: int, inputs: Arrays, seconds: float) -> list[OperatorTime]:
    session = PyTorchSession(folder, threads)
    feed = feed_for(session.inputs, inputs)
    time_calls(lambda: session.run(feed), seconds / 2, at_least=2)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profiler:
        time_calls(lambda: session.run(feed), 0, _CALLS)
    return [
        OperatorTime(
            " ".join([event.key, *(format_shape(shape) for shape in event.input_shapes if shape)]),
            event.key,
            event.self_cpu_time_total / 1e6 / _CALLS,
        )
        for event in profiler.key_averages(group_by_input_shape=True)
    ]
