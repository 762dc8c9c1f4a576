"""Times each kernel inside the running model."""

from collections import defaultdict
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

from infersweep.backend import OperatorTime
from infersweep.serving.tensors import Arrays, feed_for
from infersweep.serving.timing import time_calls
from infersweep_tvm.session import TvmSession


def profile(folder: Path, threads: int, inputs: Arrays, seconds: float) -> list[OperatorTime]:
    session = TvmSession(folder, threads)
    sizes = session.description["kernels"]
    return [
        OperatorTime(f"{name} {sizes[name]}", name.partition("_")[0], time)
        if name in sizes
        else OperatorTime(name, name.rstrip("0123456789"), time)
        for name, time in kernel_seconds(session, inputs, seconds).items()
    ]


def kernel_seconds(session: TvmSession, inputs: Arrays, seconds: float) -> dict[str, float]:
    """Each kernel's seconds per call. The session stays instrumented: do not time it later."""
    calls: list[dict[str, float]] = []
    feed, start = feed_for(session.inputs, inputs), 0.0

    def observe(_: Any, name: str, before: bool, *__: Any) -> None:
        nonlocal start
        if not before and not name.startswith("vm.builtin"):
            calls[-1][name] += perf_counter() - start
        start = perf_counter()

    def call() -> None:
        calls.append(defaultdict(float))
        session.run(feed)

    session.machine.set_instrument(observe)
    time_calls(call, seconds, at_least=3)
    return {name: median(one[name] for one in calls) for name in calls[0]}
