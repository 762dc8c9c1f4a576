"""The one timing loop, and what goes around it in the process that runs the model.

Another interpreter may run it, so it needs only the standard library of Python 3.7.
"""

import gc
import os
from contextlib import suppress
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median
from time import clock_gettime, perf_counter, process_time
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

Call = Callable[[], object]

_BLOCK_SECONDS = 0.01
_SETTLED = 0.97
_THREAD_CLOCK = 6  # Linux makes a thread's CPU clock from its id and this


def time_calls(call: Call, seconds: float, at_least: int) -> List[float]:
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


def time_turn(
    call: Call,
    cores: Sequence[int],
    seconds: float,
    at_least: int,
    warmup: Optional[int],
    settling_seconds: float,
) -> Tuple[List[float], float]:
    """The samples, and the share of a core that other processes took meanwhile."""
    start(call, cores, settling_seconds if warmup is None else 0)
    time_calls(call, 0, warmup or 0)
    began, others = perf_counter(), _busy_seconds(cores)
    samples = time_calls(call, seconds, at_least)
    elapsed = max(perf_counter() - began, 0.2)  # the kernel counts in 10 ms
    return samples, (_busy_seconds(cores) - others) / elapsed


def model_call(session: Any, feeds: Sequence[Any]) -> Call:
    """Each call takes the next feed.

    Off the CPU, the inputs are on the device beforehand, if the session can put them there.
    """
    is_staged = getattr(session, "device", "cpu") != "cpu" and hasattr(session, "staged")
    calls: List[Call] = [
        session.staged(feed) if is_staged else partial(session.run, feed) for feed in feeds
    ]
    endless = cycle(calls)
    return calls[0] if len(calls) == 1 else lambda: next(endless)()


def start(call: Call, cores: Sequence[int], settling_seconds: float) -> None:
    """Runtimes start their threads, and some compile, on the first call."""
    call()
    block: List[float] = []
    pin_threads(cores, lambda: block.extend(time_calls(call, _BLOCK_SECONDS, at_least=1)))
    if settling_seconds:
        warm_up(call, settling_seconds, previous=median(block))


def warm_up(call: Call, most_seconds: float, previous: float = float("inf")) -> None:
    """Calls until a block of calls is no faster than the one before, or time is up."""
    deadline = perf_counter() + most_seconds
    while True:
        current = median(time_calls(call, min(_BLOCK_SECONDS, most_seconds), at_least=1))
        if current > previous * _SETTLED or perf_counter() > deadline:
            return
        previous = current


def pin_threads(cores: Sequence[int], work: Call) -> None:
    """Does the work, then gives a core to each thread that it kept busy, the busiest first.

    The caller gets the first core only if no other thread needs it, and stays free: a thread that
    it starts later would inherit a single core.
    """
    before = _thread_seconds()
    work()
    seconds = {thread: now - before.get(thread, 0) for thread, now in _thread_seconds().items()}
    busiest = sorted(seconds, key=seconds.__getitem__, reverse=True)
    for thread, core in zip(busiest, cycle([*cores[1:], cores[0]])):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread, {core})


def _thread_seconds() -> Dict[int, float]:
    """The CPU time of this process's other threads."""
    seconds = {}
    for thread in {int(task.name) for task in Path("/proc/self/task").iterdir()}:
        with suppress(OSError):  # it has ended
            seconds[thread] = clock_gettime(~thread << 3 | _THREAD_CLOCK)
    del seconds[int(Path("/proc/thread-self").resolve().name)]
    return seconds


def _busy_seconds(cores: Sequence[int]) -> float:
    """How long these cores have worked for other processes, or been taken by the hypervisor."""
    names, ticks = {f"cpu{core}" for core in cores}, 0
    for name, *counts in map(str.split, Path("/proc/stat").read_text().splitlines()):
        if name in names:
            user, nice, system, _, _, irq, softirq, steal = map(int, counts[:8])
            ticks += user + nice + system + irq + softirq + steal
    return ticks / os.sysconf("SC_CLK_TCK") - process_time()
