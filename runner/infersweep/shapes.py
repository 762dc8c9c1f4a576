"""Tensor shapes: how users write them, and what a model declares."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from infersweep.errors import InputError

Shape = tuple[int, ...]
Shapes = dict[str, Shape]
Arrays = dict[str, NDArray[Any]]

UNNAMED = ""
MAX_ELEMENTS = 2**30


@dataclass(frozen=True)
class TensorSpec:
    dtype: str
    dims: tuple[int | str, ...] | None = None
    """A string names a dynamic axis. None takes any shape."""

    def fixed(self, axis: int) -> int | None:
        size = self.dims[axis] if self.dims and axis < len(self.dims) else None
        return size if isinstance(size, int) else None

    def takes(self, shape: Shape) -> bool:
        if self.dims is None:
            return True
        return len(shape) == len(self.dims) and all(
            self.fixed(axis) in (None, size) for axis, size in enumerate(shape)
        )


def parse_shapes(value: str | Mapping[str, str | Sequence[int]] | Sequence[int] | None) -> Shapes:
    """Reads `input_shape`. A shape given without a name is under UNNAMED."""
    if value is None:
        return {}
    if isinstance(value, Mapping):
        return {name: _parse_shape(dims) for name, dims in value.items()}
    if not isinstance(value, str):
        return {UNNAMED: _parse_shape(value)}
    # Names may hold colons, as in TensorFlow's input:0, so the shape follows the last one.
    parts = [part.strip().rpartition(":") for part in value.strip("; ").split(";")]
    shapes = {name: _parse_shape(dims) for name, _, dims in parts}
    if len(shapes) < len(parts) or (len(parts) > 1 and UNNAMED in shapes):
        raise InputError(f"input_shape={value} must name each input once, as in 'a:1x3;b:1x8'.")
    return shapes


def _parse_shape(dims: str | Sequence[int]) -> Shape:
    text = dims.strip("[] ") if isinstance(dims, str) else format_shape(dims)
    sizes = [] if text in ("", "scalar") else re.split(r"\s*[xX,]\s*", text)
    if not all(re.fullmatch(r"0*[1-9][0-9]{0,17}", size) for size in sizes):
        raise InputError(
            f"input_shape: {text} is not a shape. Give sizes of 1 or more, as in 1x128 or "
            "data:1x3x224x224."
        )
    shape = tuple(map(int, sizes))
    if math.prod(shape) > MAX_ELEMENTS:
        raise InputError(f"input_shape: {text} has over {MAX_ELEMENTS:,} elements, the limit.")
    return shape


def format_shape(dims: Sequence[int | str]) -> str:
    return "x".join(map(str, dims)) or "scalar"


def format_shapes(shapes: Shapes) -> str:
    """Names appear only when the inputs differ in shape."""
    if len(distinct := set(shapes.values())) == 1:
        return format_shape(distinct.pop())
    return ";".join(f"{name}:{format_shape(shape)}" for name, shape in shapes.items())
