"""A lowered model: custom kernels and stock TVM operators, in order, over flat tensors."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infersweep.serving.tensors import Shape
from infersweep_tvm.kernels.base import Schedule, Weights, distance, packing
from infersweep_tvm.kernels.integers import IntegerWeights
from infersweep_tvm.kernels.layout import Layout
from infersweep_tvm.kernels.storage import Affine, Blocks
from infersweep_tvm.kernels.workload import Workload
from infersweep_tvm.target import Processor


@dataclass(frozen=True, eq=False)
class Tensor:
    shape: Shape
    dtype: str = "float32"
    constant: NDArray[Any] | None = None
    affine: Affine | None = None
    """How it is stored in bytes. Kernels still see floats."""


@dataclass(frozen=True)
class View:
    tensor: Tensor
    layout: Layout


@dataclass(frozen=True, eq=False)
class Quantized:
    """A tensor's twin in `Blocks`, which the same launch writes."""

    blocks: Blocks
    values: Tensor
    scales: Tensor
    smoothing: NDArray[Any] | None


@dataclass(frozen=True, eq=False)
class Launch:
    workload: Workload
    inputs: list[Tensor]
    weights: Weights | IntegerWeights | None
    """The unpacked weights. How they are packed depends on the schedule."""
    operands: list[Tensor]
    output: Tensor
    quantized: Quantized | None = None

    @property
    def constants(self) -> dict[str, Any]:
        """Its arguments that describe quantization, by their roles."""
        tensors = *self.inputs, *self.operands, self.output
        affine = np.array([one.affine.constants for one in tensors if one.affine], np.float32)
        return {"affine": affine.ravel(), "smoothing": self.quantized and self.quantized.smoothing}

    @property
    def outputs(self) -> list[Tensor]:
        twins = [self.quantized.values, self.quantized.scales] if self.quantized else []
        return twins if self.workload.types.only_blocks else [self.output, *twins]

    def packed(self, schedule: Schedule, processor: Processor) -> Weights | None:
        if self.weights is None:
            return None
        return self.workload.kernel.pack(self.weights, schedule, processor).reshape(-1)


@dataclass(frozen=True)
class Stock:
    """An operator that has no custom kernel. It gets dense, row-major tensors."""

    expr: Any
    inputs: list[View]
    output: Tensor


@dataclass
class Program:
    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, View] = field(default_factory=dict)
    steps: list[Launch | Stock] = field(default_factory=list)
    checks: list[tuple[str, View]] = field(default_factory=list)
    """Error messages, each with the flag that triggers it."""
    functions: dict[str, Any] = field(default_factory=dict)
    """The TIR functions that stock operators call."""

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]


def tunable(programs: Sequence[Program], processor: Processor) -> dict[str, Launch]:
    """One launch of each workload that has more schedules than its default."""
    launches = {one.workload.name: one for program in programs for one in program.launches}
    return {n: one for n, one in launches.items() if one.workload.kernel.alternatives(processor)}


def shared_packing(
    programs: Sequence[Program], wanted: Mapping[str, Schedule], processor: Processor
) -> dict[str, Schedule]:
    """For each workload, the schedule nearest the wanted one that lets gears share weights."""
    schedules: dict[str, Schedule] = {}
    packings: dict[object, object] = {}
    for launch in (launch for program in programs for launch in program.launches):
        name, kernel = launch.workload.name, launch.workload.kernel
        weights: Any = getattr(launch.weights, "values", launch.weights)
        key = content_key(weights) if programs[1:] and weights is not None else launch
        chosen = schedules.get(name) or wanted.get(name) or kernel.default(processor)
        if packings.setdefault(key, packing(chosen)) != packing(chosen) and name not in schedules:
            fitting = [one for one in kernel.space(processor) if packing(one) == packings[key]]
            chosen = min(fitting or [chosen], key=lambda one: distance(one, chosen))
        schedules[name] = chosen
    return schedules


def content_key(array: NDArray[Any]) -> object:
    return hashlib.sha256(raw_bytes(array)).digest(), array.shape, array.dtype.name


def raw_bytes(array: NDArray[Any]) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
