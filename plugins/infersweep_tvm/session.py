"""Runs a compiled model."""

import json
import mmap
import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infersweep.errors import InputError
from infersweep.shapes import Arrays, TensorSpec
from infersweep.timing import time_calls
from infersweep_tvm.library import relax, tvm, tvm_ffi

LIBRARY, WEIGHTS, DESCRIPTION = "model.so", "weights.bin", "model.json"
ALIGNMENT = 64
_ONE_CORE_FOR_EACH_THREAD = -2


class TvmSession:
    def __init__(self, folder: Path, threads: int) -> None:
        start_threads(threads)
        description = json.loads((folder / DESCRIPTION).read_bytes())
        declared = description["inputs"].items()
        self.inputs = {name: TensorSpec(dtype, tuple(shape)) for name, (shape, dtype) in declared}
        self._outputs, self._index_limits = description["outputs"], description["index_limits"]
        memory = allocate((folder / WEIGHTS).stat().st_size)
        with (folder / WEIGHTS).open("rb") as file:
            file.readinto(memory.data)
        weights = [
            np.ndarray(shape, dtype, memory, at) for at, shape, dtype in description["weights"]
        ]
        tensors = {name: tvm.runtime.empty(shape, dtype) for name, (shape, dtype) in declared}
        self._tensors = tensors
        machine = relax.VirtualMachine(tvm.runtime.load_module(str(folder / LIBRARY)), tvm.cpu())
        # Bound once: handing a hundred weights over from Python on each call is slow.
        machine.save_function("main", "run", *tensors.values(), *map(tvm_ffi.from_dlpack, weights))
        self._machine, self._run = machine, machine["run"]

    def run(self, inputs: Arrays) -> Arrays:
        for name, rows in self._index_limits.items():  # TVM's gather would read past the table
            if inputs[name].max() >= rows or inputs[name].min() < -rows:
                raise InputError(f"{name} holds an index outside its table of {rows} rows.")
        for name, tensor in self._tensors.items():
            tensor.copyfrom(inputs[name])
        return {name: t.numpy() for name, t in zip(self._outputs, self._run(), strict=True)}

    def profile(self, inputs: Arrays, seconds: float) -> dict[str, float]:
        """The seconds that each kernel takes of one call."""
        calls: list[dict[str, float]] = []
        start = 0.0

        def observe(_: Any, name: str, before: bool, *__: Any) -> None:
            nonlocal start
            if not before and not name.startswith("vm.builtin"):
                calls[-1][name] += perf_counter() - start
            start = perf_counter()

        def call() -> None:
            calls.append(defaultdict(float))
            self.run(inputs)

        self._machine.set_instrument(observe)  # for good: such a session is not timed afterwards
        time_calls(call, seconds, at_least=3)
        return {name: median(one[name] for one in calls) for name in calls[0]}


def start_threads(threads: int) -> None:
    """Left alone, TVM takes half of the machine's CPUs, whichever this process may use."""
    cores = sorted(os.sched_getaffinity(0))[:threads]
    os.environ["TVM_NUM_THREADS"] = str(threads)
    configure = tvm.get_global_func("runtime.config_threadpool")
    configure(_ONE_CORE_FOR_EACH_THREAD, threads, [str(core) for core in cores])


def allocate(size: int) -> NDArray[Any]:
    """Bytes on huge pages, where the system allows: streaming weights then misses no TLB."""
    memory = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8, size)
