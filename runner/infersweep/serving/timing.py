"""Pins threads, warms up and times calls, in the process that holds the model.

That process may run another Python, so this file uses only Python 3.7's standard library.
"""

import gc
import os
import re
from contextlib import suppress
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median
from time import clock_gettime, perf_counter, process_time
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple

Work = Callable[[], object]

_BLOCK_SECONDS = 0.01
_SETTLED = 0.97
_THREAD_CLOCK = 6  # Linux makes a thread's CPU clock from its id and this


def time_calls(call: Work, seconds: float, at_least: int) -> List[float]:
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


class Regimen(NamedTuple):
    """How to time a model in one round."""

    cores: Sequence[int]
    seconds: float
    at_least: int
    """The fewest calls to time, however long they take."""
    warmup: Optional[int] = None
    """A fixed number of warm-up calls. Without one, it warms up until the latency settles."""
    settling_seconds: float = 0
    """The longest that settling may take."""


def drive(call: Work, regimen: Regimen) -> Tuple[List[float], float]:
    """Times a round. Returns each call's seconds, and how many cores other processes used."""
    call()  # runtimes start their threads, and some compile, on the first call
    block: List[float] = []
    pin_threads(regimen.cores, lambda: block.extend(time_calls(call, _BLOCK_SECONDS, at_least=1)))
    if regimen.settling_seconds and regimen.warmup is None:
        warm_up(call, regimen.settling_seconds, previous=median(block))
    time_calls(call, 0, regimen.warmup or 0)
    began, others = perf_counter(), _busy_seconds(regimen.cores)
    samples = time_calls(call, regimen.seconds, regimen.at_least)
    elapsed = max(perf_counter() - began, 0.2)  # /proc/stat has a resolution of 10 ms
    return samples, (_busy_seconds(regimen.cores) - others) / elapsed


class MeteredSession:
    """Loads a session in this process, and measures its load time, memory and latency."""

    def __init__(self, load: Callable[[], Any]) -> None:
        self._unloaded_mb, began = _peak_memory_mb(), perf_counter()
        self.session = load()
        self.load_seconds = perf_counter() - began
        self.inputs, self.run = self.session.inputs, self.session.run

    def added_memory_mb(self) -> float:
        return _peak_memory_mb() - self._unloaded_mb

    def time(self, feeds: Sequence[Any], regimen: Regimen) -> Tuple[List[float], float]:
        """Cycles through the feeds. On a GPU they are copied over first, if the session can."""
        session = self.session
        is_staged = getattr(session, "device", "cpu") != "cpu" and hasattr(session, "staged")
        calls = [session.staged(feed) if is_staged else partial(self.run, feed) for feed in feeds]
        endless = cycle(calls)
        return drive(calls[0] if len(calls) == 1 else lambda: next(endless)(), regimen)


def _peak_memory_mb() -> float:
    """The peak RSS, from /proc: getrusage would include the parent process's peak."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def warm_up(call: Work, most_seconds: float, previous: float = float("inf")) -> None:
    """Calls until a block of calls is no faster than the one before, or time is up."""
    deadline = perf_counter() + most_seconds
    while True:
        current = median(time_calls(call, min(_BLOCK_SECONDS, most_seconds), at_least=1))
        if current > previous * _SETTLED or perf_counter() > deadline:
            return
        previous = current


def pin_threads(cores: Sequence[int], work: Work) -> None:
    """Runs `work`, then pins the process's other threads to cores, the busiest first.

    The first core is handed out last, to leave it to the calling thread. That thread is not pinned,
    since any thread that it starts later would inherit the single core.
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
