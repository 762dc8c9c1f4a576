"""Named arrays, their shapes, and the interface of a session that runs a model on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
Shapes = dict[str, Shape]
Arrays = dict[str, NDArray[Any]]


class RefusedError(ValueError):
    """The artifact cannot take this input, or cannot run on this machine."""


@dataclass(frozen=True)
class TensorSpec:
    dtype: str
    dims: tuple[int | str, ...] | None = None
    """A string names a dynamic axis. None means that even the rank is unknown."""

    def fixed(self, axis: int) -> int | None:
        size = self.dims[axis] if self.dims and axis < len(self.dims) else None
        return size if isinstance(size, int) else None

    def describe(self) -> str:
        return "any shape" if self.dims is None else f"[{', '.join(map(str, self.dims))}]"

    def takes(self, shape: Shape) -> bool:
        if self.dims is None:
            return True
        sizes_fit = all(self.fixed(axis) in (None, size) for axis, size in enumerate(shape))
        return len(shape) == len(self.dims) and sizes_fit


class Session(Protocol):
    """A loaded artifact."""

    @property
    def inputs(self) -> Mapping[str, TensorSpec]: ...

    def run(self, inputs: Arrays) -> Arrays: ...


def feed_for(inputs: Mapping[str, TensorSpec], arrays: Mapping[str, Any]) -> Arrays:
    """Picks the model's inputs from `arrays`, converts their dtypes and checks their shapes."""
    feed = {}
    if len(inputs) == 1 and list(arrays) == ["arr_0"]:  # numpy.savez(file, array) gave no name
        arrays = dict.fromkeys(inputs, arrays["arr_0"])
    for name, spec in inputs.items():
        if name not in arrays:
            raise RefusedError(f"The model needs an input {name}; it got {', '.join(arrays)}.")
        feed[name] = _converted(name, np.asarray(arrays[name]), spec.dtype)
        if not spec.takes(feed[name].shape):
            given = format_shape(feed[name].shape)
            raise RefusedError(f"The model's input {name} is {spec.describe()}, not {given}.")
    return feed


def _converted(name: str, array: NDArray[Any], dtype: str) -> NDArray[Any]:
    if array.dtype == dtype:
        return np.asarray(array, order="C")
    try:
        with np.errstate(invalid="ignore"):
            converted = np.asarray(array, dtype, order="C")
    except (ValueError, TypeError, OverflowError):
        converted = None
    if converted is None or (converted.dtype.kind in "biu" and (converted != array).any()):
        raise RefusedError(f"The model's input {name} is {dtype}, which cannot hold its values.")
    return converted


def gear_of(gears: Sequence[Mapping[str, Sequence[int]]], inputs: Arrays) -> int:
    """The index of the gear that the inputs match. A gear is a set of compiled input shapes."""
    for number, gear in enumerate(gears):
        if all(inputs[name].shape == tuple(shape) for name, shape in gear.items()):
            return number
    given = format_shapes({name: inputs[name].shape for name in gears[0]})
    raise RefusedError(
        f"This artifact serves {', '.join(map(format_shapes, gears))}, not {given}. Build it with "
        "that size in input_shape or dynamic_dims."
    )


def read_arrays(path: Path) -> Arrays:
    try:
        with np.load(path, allow_pickle=False) as saved:
            return dict(saved)
    except (OSError, ValueError, TypeError, EOFError, BadZipFile) as error:
        if "Object arrays" in str(error):
            raise RefusedError(
                f"{path} holds Python objects, as a pandas column does. Save texts with "
                ".astype(str), and numbers with .astype(float) or .astype(int)."
            ) from None
        raise RefusedError(
            f"Cannot read {path} ({error}). Save plain arrays with numpy.savez(FILE, NAME=array)."
        ) from None


def format_shape(dims: Sequence[int | str]) -> str:
    return "x".join(map(str, dims)) or "scalar"


def format_shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    """Names appear only when the inputs differ in shape."""
    if len(distinct := set(map(tuple, shapes.values()))) == 1:
        return format_shape(distinct.pop())
    return ";".join(f"{name}:{format_shape(shape)}" for name, shape in shapes.items())
