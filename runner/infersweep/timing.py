"""The one timing loop. It needs only the standard library and runs on Python 3.7."""

import gc
from statistics import median
from time import perf_counter
from typing import Callable, List

WARMUP_BLOCK_SECONDS = 0.01
SETTLED = 0.97


def time_calls(call: Callable[[], object], seconds: float, at_least: int) -> List[float]:
    """The seconds that each call took, over at least `seconds` and `at_least` calls."""
    samples: List[float] = []
    collecting = gc.isenabled()
    gc.disable()
    try:
        end = perf_counter()
        deadline = end + seconds
        while end < deadline or len(samples) < at_least:
            start = perf_counter()
            call()
            end = perf_counter()
            samples.append(end - start)
    finally:
        if collecting:
            gc.enable()
    return samples


def warm_up(
    call: Callable[[], object], most_seconds: float, previous: float = float("inf")
) -> None:
    """Calls until a block of calls is no faster than the one before, or time is up."""
    deadline = perf_counter() + most_seconds
    while True:
        current = median(time_calls(call, min(WARMUP_BLOCK_SECONDS, most_seconds), at_least=1))
        if current > previous * SETTLED or perf_counter() > deadline:
            return
        previous = current
