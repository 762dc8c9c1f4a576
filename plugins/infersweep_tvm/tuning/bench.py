"""Measures one schedule of one kernel, in a child process that may safely crash."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from statistics import fmean, median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infersweep.errors import MismatchError
from infersweep.manifest import Tuning
from infersweep.serving.timing import time_calls
from infersweep.workers.isolation import isolated
from infersweep_tvm.codegen.assembly import PIPELINE
from infersweep_tvm.kernels.base import Schedule, Weights
from infersweep_tvm.library import tirx, tvm_ffi
from infersweep_tvm.lowering.program import Launch
from infersweep_tvm.session import ALIGNMENT, allocate, start_threads
from infersweep_tvm.target import Processor

TOLERANCE = 1e-4
_HOPELESS = 1.3  # a candidate this many times slower than the default is measured only once
_UNWRITTEN = 0x71  # four of these bytes make 1e30
_MOST_PLACES, _LARGEST_POOL = 512, 256 << 20


@dataclass(frozen=True)
class _Built:
    function: Any
    weights: Weights | None


class KernelTimer:
    """Times a kernel with cold weights, as in a model, where other layers evict them from cache.

    Each timed call reads its weights from a different part of a pool as large as the model's
    weights.
    """

    def __init__(
        self, target: Any, processor: Processor, settings: Tuning, weight_bytes: int
    ) -> None:
        self.target, self.processor, self.settings = target, processor, settings
        self.pool = _floats(min(weight_bytes, _LARGEST_POOL) // 4)
        self.pool[:] = 0.01
        self.prepared: dict[str, tuple[_Built, list[NDArray[Any]]]] = {}

    def measure(self, launch: Launch, schedule: Schedule) -> tuple[float, float]:
        """Returns the seconds of this schedule and of the default.

        Raises JobError if the kernel crashes, hangs or is wrong.
        """
        workload = launch.workload
        if workload.name not in self.prepared:  # built once, for every fork to inherit
            default = self._build(launch, workload.kernel.default(self.processor))
            self.prepared[workload.name] = default, _inputs(launch)
        return isolated(partial(self._compare, launch, schedule), self.settings.timeout)

    def _build(self, launch: Launch, schedule: Schedule) -> _Built:
        packed = launch.packed(schedule, self.processor)
        function = launch.workload.function(schedule, self.processor, packed)
        module = tirx.build(function.with_attr("global_symbol", "main"), self.target, PIPELINE)
        return _Built(module["main"], None if packed is None else _aligned(packed))

    def _compare(self, launch: Launch, schedule: Schedule) -> tuple[float, float]:
        default, arrays = self.prepared[launch.workload.name]
        candidate = self._build(launch, schedule)
        start_threads(self.processor.threads)
        tensors, split = list(map(tvm_ffi.from_dlpack, arrays)), len(launch.inputs)
        written = (one for one in launch.workload.arguments(None) if one.role == "output")
        outputs = [_aligned(np.empty(size, dtype)) for _, size, dtype in written]

        def caller(built: _Built, places: list[Weights | None]) -> Callable[[], object]:
            after = [*tensors[split:], *map(tvm_ffi.from_dlpack, outputs)]
            weights = ([] if place is None else [tvm_ffi.from_dlpack(place)] for place in places)
            arguments = cycle([(*tensors[:split], *weight_args, *after) for weight_args in weights])
            return lambda: built.function(*next(arguments))

        results = []
        for built in (default, candidate):
            for output in outputs:
                output.view(np.uint8)[:] = _UNWRITTEN
            caller(built, [built.weights])()
            results.append([np.nan_to_num(output).astype(float) for output in outputs])
        for output, exact, found in zip(outputs, *results, strict=True):
            allowed = 1 if output.dtype == np.uint8 else TOLERANCE * np.abs(exact).max()
            if (error := np.abs(exact - found).max()) > allowed:
                raise MismatchError(f"Its output is off by {error:.2g}.")

        run_candidate = caller(candidate, self._places(candidate.weights, phase=0))
        run_default = caller(default, self._places(default.weights, phase=1))
        pairs: list[tuple[float, float]] = []
        while len(pairs) < self.settings.repeat and not (
            pairs and min(a / b for a, b in pairs) > _HOPELESS
        ):
            pairs.append((self._time(run_candidate), self._time(run_default)))
        default_seconds = median(b for _, b in pairs)
        return median(a / b for a, b in pairs) * default_seconds, default_seconds

    def _places(self, weights: Weights | None, phase: int) -> list[Weights | None]:
        """Weight buffers in the pool.

        The two kernels start half a pool apart, so that neither warms the cache for the other.
        """
        if weights is None or 2 * weights.size > self.pool.size:
            return [weights]
        count = min(self.pool.size // (weights.size + ALIGNMENT), _MOST_PLACES)
        stride = self.pool.size // count // ALIGNMENT * ALIGNMENT
        starts = ((index + phase * count // 2) % count * stride for index in range(count))
        return [self.pool[start : start + weights.size] for start in starts]

    def _time(self, call: Callable[[], object]) -> float:
        settings = self.settings
        if settings.flush_cache:
            _floats(_LARGEST_POOL // 4).fill(1)
        samples = time_calls(call, settings.min_repeat_ms / 1e3, settings.number)
        return fmean(samples) if settings.flush_cache else median(samples)


def _floats(count: int) -> Weights:
    return allocate(count * 4).view(np.float32)


def _aligned(array: NDArray[Any]) -> NDArray[Any]:
    copy = allocate(array.nbytes).view(array.dtype)
    copy[:] = array.reshape(-1)
    return copy


def _inputs(launch: Launch) -> list[NDArray[Any]]:
    """Every argument but the weights and the outputs."""
    random, arrays = np.random.default_rng(0), []
    for role, size, dtype in launch.workload.arguments(None):
        if role in launch.constants:
            arrays.append(launch.constants[role])
        elif role != "output":
            is_bytes = dtype == "uint8"
            values = random.integers(0, 256, size) if is_bytes else random.standard_normal(size)
            arrays.append(values.astype(dtype))
    return list(map(_aligned, arrays))
