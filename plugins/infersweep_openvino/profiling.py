"""Per-operator times from OpenVINO's performance counters."""

from pathlib import Path

from infersweep.backend import OperatorTime
from infersweep.serving.tensors import Arrays, feed_for
from infersweep.serving.timing import time_calls
from infersweep_openvino.session import OpenVinoSession


def profile(folder: Path, threads: int, inputs: Arrays, seconds: float) -> list[OperatorTime]:
    session = OpenVinoSession(folder, threads, profiled=True)
    feed = feed_for(session.inputs, inputs)
    time_calls(lambda: session.run(feed), seconds, at_least=10)
    (request,) = session.requests.values()
    return [
        OperatorTime(node.node_name, node.node_type, node.real_time.total_seconds())
        for node in request.profiling_info  # each is a mean over the calls
        if node.real_time
    ]
