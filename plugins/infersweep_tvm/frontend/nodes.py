"""The plain nodes that a model is read into, which are quick to match."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infersweep.serving.tensors import Shape
from infersweep_tvm.kernels.integers import IntegerWeights
from infersweep_tvm.kernels.storage import Affine


@dataclass(eq=False)
class Node:
    op: str
    """Relax's name without its prefix, or `input`, `constant` or `tuple`."""
    args: list["Node"]
    shape: Shape
    dtype: str
    expr: Any = None
    """The Relax expression, for operators that are left to TVM."""
    constant: NDArray[Any] | None = None
    users: list["Node"] = field(default_factory=list, repr=False)
    exact: bool = False
    """Whether a discontinuous operator depends on it, so that it must round as ONNX says."""
    integers: IntegerWeights | None = None
    """For constant weights that are quantized: their bytes."""
    affine: Affine | None = None
    """For an `identity` that rounds its argument to 8 bits: how it is stored."""
    smoothing: "Node | None" = None
    """For an int8 matmul: each input column's factor, and then each one's offset."""

    @property
    def attrs(self) -> Any:
        return self.expr.attrs

    @property
    def scalar(self) -> float | None:
        return (
            None if self.constant is None or self.constant.size > 1 else float(self.constant.item())
        )

    @property
    def is_float(self) -> bool:
        """Whether the node and its arguments are non-empty float32, as custom kernels require."""
        return all(node.dtype == "float32" and all(node.shape) for node in (self, *self.args))


def constant_node(value: Any) -> Node:
    array = np.asarray(value, np.float32 if isinstance(value, float) else None)
    return Node("constant", [], array.shape, array.dtype.name, constant=array)
