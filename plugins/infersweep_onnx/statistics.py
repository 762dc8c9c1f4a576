"""Runs the calibration examples, and records each channel of the values that layers read."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from infersweep.serving.tensors import Arrays, read_arrays
from infersweep.workers.isolation import report_progress
from infersweep_onnx import MODEL
from infersweep_onnx.files import runner

_FILE = "statistics.npz"
_MOST_EXAMPLES = 64


class Channels(NamedTuple):
    """Each field has a row for each example, and a column for each channel."""

    low: NDArray[Any]
    high: NDArray[Any]
    mean: NDArray[Any]
    square: NDArray[Any]
    """The mean of the squares."""
    nonzero: NDArray[Any]
    """How many values are not 0."""


def collect(out: Path, *, model: Path, calibration: Path) -> None:
    proto = onnx.load(model / MODEL)
    axes, graph = dict(_watched(proto.graph)), proto.graph
    outputs = {value.name for value in graph.output}
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in axes.keys() - outputs)
    run, rows = runner(proto), dict[str, list[Any]]({name: [] for name in axes})
    del proto, graph
    for values in map(run, spread(calibration, _MOST_EXAMPLES)):
        for name, value in ((name, values[name]) for name in axes):
            if value.dtype == np.float32 and value.size and value.ndim > 1:
                table = np.moveaxis(value, axes[name], 0).reshape(value.shape[axes[name]], -1)
                squares = np.einsum("ij,ij->i", table, table) / table.shape[1]
                rows[name].append(
                    [table.min(1), table.max(1), table.mean(1), squares, np.count_nonzero(table, 1)]
                )
    found = {
        name: np.stack(own, 1, dtype=np.float32)
        for name, own in rows.items()
        if len({len(r[0]) for r in own}) == 1
    }
    np.savez(out / _FILE, np.array(list(found), str), *found.values())


def read_statistics(folder: Path) -> dict[str, Channels]:
    """By the value's name. One that held NaN or infinity is left out."""
    names, *arrays = read_arrays(folder / _FILE).values()
    pairs = zip(names.tolist(), arrays, strict=True)
    return {name: Channels(*array) for name, array in pairs if np.isfinite(array).all()}


def spread(calibration: Path, most: int) -> Iterator[Arrays]:
    """Some of the examples, from all through the folder."""
    files = sorted(calibration.glob("*.npz"))
    files = files[:: -(-len(files) // most)]
    for number, file in enumerate(files):
        report_progress("calibrating", number, len(files))
        yield read_arrays(file)


def _watched(graph: onnx.GraphProto) -> Iterator[tuple[str, int]]:
    """Each value with its axis of channels: the layers' inputs, and what a convolution adds to."""
    weights, convolved = {tensor.name for tensor in graph.initializer}, set[str]()
    for node in graph.node:
        if node.op_type in ("Conv", "MatMul", "Gemm") and node.input[1] in weights:
            yield node.input[0], 1 if node.op_type == "Conv" else -1
            convolved.update(node.output if node.op_type == "Conv" else ())
        elif node.op_type == "Add" and convolved.issuperset(node.input):
            yield node.input[0], 1
