"""A lowered model: our kernels and TVM's own operators, in order, over flat tensors."""

from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from infersweep.shapes import Shape
from infersweep_tvm.kernels.base import Schedule, Weights, Workload
from infersweep_tvm.layout import Layout
from infersweep_tvm.target import Processor


@dataclass(frozen=True, eq=False)
class Tensor:
    shape: Shape
    dtype: str = "float32"
    constant: NDArray[Any] | None = None


@dataclass(frozen=True)
class View:
    tensor: Tensor
    layout: Layout


@dataclass(frozen=True)
class Launch:
    workload: Workload
    inputs: list[Tensor]
    weights: Weights | None
    """As the model has them. How they are packed depends on the schedule."""
    operands: list[Tensor]
    output: Tensor

    def packed(self, schedule: Schedule, processor: Processor) -> Weights | None:
        if self.weights is None:
            return None
        return self.workload.kernel.pack(self.weights, schedule, processor).reshape(-1)


@dataclass(frozen=True)
class Stock:
    """An operator that has no kernel of ours. It gets dense, row-major tensors."""

    expr: Any
    inputs: list[View]
    output: Tensor


@dataclass
class Program:
    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, View] = field(default_factory=dict)
    steps: list[Launch | Stock] = field(default_factory=list)
    index_limits: dict[str, int] = field(default_factory=dict)

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    def tunable(self, processor: Processor) -> dict[str, Launch]:
        """One launch of each workload that has more schedules than its default."""
        launches = {launch.workload.name: launch for launch in self.launches}
        return {
            n: one for n, one in launches.items() if one.workload.kernel.alternatives(processor)
        }
