"""Runs a compiled model."""

import json
import mmap
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infersweep.serving.host import hiding
from infersweep.serving.tensors import Arrays, RefusedError, TensorSpec, gear_of

with hiding("torch"):  # TVM would import it, and the two can crash in one process
    import tvm
    import tvm_ffi
    from tvm import relax

LIBRARY, WEIGHTS, DESCRIPTION = "model.so", "weights.bin", "model.json"
ALIGNMENT = 64
_ONE_CORE_FOR_EACH_THREAD = -2


class TvmSession:
    def __init__(self, folder: Path, threads: int) -> None:
        start_threads(threads)
        self.description = about = json.loads((folder / DESCRIPTION).read_bytes())
        self.inputs = {name: TensorSpec(dtype) for name, dtype in about["inputs"].items()}
        self._outputs, self._index_limits = about["outputs"], about["index_limits"]
        self._gears = [gear["shapes"] for gear in about["gears"]]
        memory = allocate((folder / WEIGHTS).stat().st_size)
        with (folder / WEIGHTS).open("rb") as file:
            file.readinto(memory.data)
        arrays = (np.ndarray(shape, dtype, memory, at) for at, shape, dtype in about["weights"])
        weights = list(map(tvm_ffi.from_dlpack, arrays))
        library = tvm.runtime.load_module(str((folder / LIBRARY).absolute()))
        self.machine, self._calls = relax.VirtualMachine(library, tvm.cpu()), []
        for number, gear in enumerate(about["gears"]):
            shapes = gear["shapes"].items()
            tensors = {
                name: tvm.runtime.empty(shape, about["inputs"][name]) for name, shape in shapes
            }
            # Bound once: handing a hundred weights over from Python on each call is slow.
            own = (weights[index] for index in gear["weights"])
            self.machine.save_function(f"gear{number}", f"run{number}", *tensors.values(), *own)
            self._calls.append((tensors, self.machine[f"run{number}"]))

    def run(self, inputs: Arrays) -> Arrays:
        tensors, call = self._calls[gear_of(self._gears, inputs)]
        for name, rows in self._index_limits.items():  # TVM's gather would read past the table
            if inputs[name].max() >= rows or inputs[name].min() < -rows:
                raise RefusedError(f"{name} holds an index outside its table of {rows} rows.")
        for name, tensor in tensors.items():
            tensor.copyfrom(inputs[name])
        return {name: t.numpy() for name, t in zip(self._outputs, call(), strict=True)}


def start_threads(threads: int) -> None:
    """Left alone, TVM takes half of the machine's CPUs, whichever this process may use."""
    allowed = sorted(os.sched_getaffinity(0))
    os.environ["TVM_NUM_THREADS"] = str(threads)
    configure = tvm.get_global_func("runtime.config_threadpool")
    configure(_ONE_CORE_FOR_EACH_THREAD, threads, [str(core) for core in allowed[:threads]])
    os.sched_setaffinity(0, allowed)  # it narrows the caller too, and all that the caller starts


def allocate(size: int) -> NDArray[Any]:
    """Bytes on huge pages, where the system allows: streaming weights then misses no TLB."""
    memory = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8, size)
