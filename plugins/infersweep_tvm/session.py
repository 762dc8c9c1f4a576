"""Runs a compiled model."""

import hashlib
import json
import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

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
_ONE_CORE_FOR_EACH_THREAD, _SHARED_CORES = -2, -3
_this_thread = threading.local()
T = TypeVar("T")


class TvmSession:
    """Takes one call at a time, from any thread.

    TVM gives each calling thread a separate thread pool, which can never grow. So a call runs on
    the calling thread only if that thread's pool matches this session's threads and cores. All
    other calls go to one helper thread.
    """

    def __init__(self, folder: Path, threads: int) -> None:
        self._pool = threads, sorted(os.sched_getaffinity(0))
        self._helpers: dict[int, _Helper] = {}
        if not hasattr(_this_thread, "pool"):
            start_threads(*self._pool)
        self.description = about = json.loads((folder / DESCRIPTION).read_bytes())
        self.inputs = {name: TensorSpec(dtype) for name, dtype in about["inputs"].items()}
        self._outputs = about["outputs"]
        self._index_limits = about.get("index_limits", {})  # older artifacts have no checks
        self._gears = [gear["shapes"] for gear in about["gears"]]
        memory = allocate((folder / WEIGHTS).stat().st_size)
        with (folder / WEIGHTS).open("rb") as file:
            file.readinto(memory.data)
        arrays = (np.ndarray(shape, dtype, memory, at) for at, shape, dtype in about["weights"])
        weights = list(map(tvm_ffi.from_dlpack, arrays))
        library = _load_library((folder / LIBRARY).read_bytes())
        self.machine, self._calls = relax.VirtualMachine(library, tvm.cpu()), []
        for number, gear in enumerate(about["gears"]):
            shapes = gear["shapes"].items()
            tensors = {
                name: tvm.runtime.empty(shape, about["inputs"][name]) for name, shape in shapes
            }
            # The arguments are bound once: passing a hundred weights from Python per call is slow.
            gear_weights = (weights[index] for index in gear["weights"])
            self.machine.save_function(
                f"gear{number}", f"run{number}", *tensors.values(), *gear_weights
            )
            self._calls.append((tensors, self.machine[f"run{number}"], gear.get("checks", [])))

    def run(self, inputs: Arrays) -> Arrays:
        process = os.getpid()  # no thread survives a fork
        if getattr(_this_thread, "pool", None) == (process, *self._pool):
            return self._run(inputs)
        if process not in self._helpers:
            self._helpers[process] = _Helper(*self._pool)
        return self._helpers[process].call(partial(self._run, inputs))

    def _run(self, inputs: Arrays) -> Arrays:
        tensors, call, checks = self._calls[gear_of(self._gears, inputs)]
        for name, rows in self._index_limits.items():
            if inputs[name].max() >= rows or inputs[name].min() < -rows:
                raise RefusedError(f"{name} holds an index outside its table of {rows} rows.")
        for name, tensor in tensors.items():
            tensor.copyfrom(inputs[name])
        results, count = [tensor.numpy() for tensor in call()], len(self._outputs)
        for message, flag in zip(checks, results[count:], strict=True):
            if flag:
                raise RefusedError(message)
        return dict(zip(self._outputs, results[:count], strict=True))


class _Helper:
    """A thread with a TVM thread pool. The thread ends when this object is collected.

    An executor would refuse work after the main thread ends, while a server's other threads run on.
    """

    def __init__(self, threads: int, cores: Sequence[int]) -> None:
        self._calls: SimpleQueue[Any] = SimpleQueue()
        threading.Thread(target=self._serve, args=[self._calls], name="tvm", daemon=True).start()
        weakref.finalize(self, self._calls.put, None).atexit = False
        self.call(partial(start_threads, threads, cores))

    def call(self, work: Callable[[], T]) -> T:
        result: Future[T] = Future()
        self._calls.put((work, result))
        return result.result()

    @staticmethod
    def _serve(calls: SimpleQueue[Any]) -> None:
        for work, result in iter(calls.get, None):
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)
            del work, result  # they would keep the session, and so this thread, alive


def start_threads(threads: int, cores: Sequence[int] = ()) -> None:
    """Starts this thread's pool. By default, TVM takes half of all CPUs and ignores affinity."""
    allowed = list(cores) or sorted(os.sched_getaffinity(0))
    configure, names = tvm.get_global_func("runtime.config_threadpool"), list(map(str, allowed))
    configure(_ONE_CORE_FOR_EACH_THREAD, threads, names[:threads])
    if 1 < threads < len(allowed):  # if pinned, all sessions would crowd the first cores
        configure(_SHARED_CORES, threads, names)
    # Undo TVM's pinning of the caller, which its children would inherit.
    os.sched_setaffinity(0, allowed)
    _this_thread.pool = os.getpid(), threads, allowed


def _load_library(code: bytes) -> Any:
    """Loads the library from an anonymous copy, so that the code cannot change once loaded."""
    in_memory = hasattr(os, "memfd_create")  # conda's Python may lack it
    with (
        os.fdopen(os.memfd_create(LIBRARY), "wb") if in_memory else tempfile.TemporaryFile() as file
    ):
        file.write(code)
        file.flush()
        # dlopen caches libraries by path, and descriptor numbers are reused. So the path also
        # encodes the code's hash, as redundant `/` and `./` components.
        bits = f"{int.from_bytes(hashlib.sha256(code).digest()[:16], 'big'):b}"
        path = f"/proc/self/fd/{bits.replace('0', '/').replace('1', './')}{file.fileno()}"
        library = tvm_ffi.get_global_func("ffi.Module.load_from_file.so")(path, "so")
    tvm_ffi.get_global_func("ffi.ModuleGlobalsAdd")(library)  # never unloaded, as in load_module
    return library


def allocate(size: int) -> NDArray[Any]:
    """Allocates huge pages where the system allows, so streaming weights avoids TLB misses."""
    memory = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8, size)
