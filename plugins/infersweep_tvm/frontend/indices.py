"""Clamps the indices of gathers and scatters, which TVM does not check, and flags bad ones."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from infersweep.serving.tensors import Shape
from infersweep_tvm.library import relax, tvm


def table_sizes(
    operator: str, shapes: Sequence[Any], attributes: Mapping[str, Any]
) -> dict[int, Shape]:
    """For each input that holds indices, the sizes of the axes that it indexes."""
    if operator in ("Gather", "GatherElements", "Scatter", "ScatterElements"):
        return {1: (shapes[0][attributes.get("axis", 0)],)}
    if operator in ("GatherND", "ScatterND"):
        return {1: shapes[0][attributes.get("batch_dims", 0) :][: shapes[1][-1]]}
    if operator == "MaxUnpool":
        return {1: (math.prod(shapes[0]),)}
    if operator == "RoiAlign":
        return {2: shapes[0][:1]}
    if operator == "EmbedLayerNormalization":
        given = dict(enumerate(shapes))
        tables = {0: 2, 1: 4, 8: 3}  # words, segments and positions
        return {ids: given[t][:1] for ids, t in tables.items() if given.get(ids) and given.get(t)}
    return {}


def bounded(builder: Any, indices: Any, sizes: Shape) -> tuple[Any, Any]:
    """Returns the indices clamped to the table, and a flag that is 1 if any was out of range.

    The flag is None if the indices need no check at run time.
    """
    op = relax.op
    if not isinstance(indices.ty, relax.TensorType) or 0 in map(int, indices.ty.shape.values):
        return indices, None
    size = np.array(sizes if sizes[1:] else sizes[0], str(indices.ty.dtype))
    known = indices.value.numpy() if isinstance(indices, tvm.ir.GenericConst) else 0
    if np.any((known >= size) | (known < -size)):
        raise IndexError("An index lies outside its table")
    if isinstance(indices, tvm.ir.GenericConst):
        return indices, None
    zero, rows, last = (relax.const(np.asarray(n), size.dtype.name) for n in (0, size, size - 1))
    from_start = builder.emit(op.where(op.less(indices, zero), op.add(indices, rows), indices))
    inside = builder.emit(op.minimum(op.maximum(from_start, zero), last))
    return inside, builder.emit(op.max(op.astype(op.not_equal(inside, from_start), "int32")))
