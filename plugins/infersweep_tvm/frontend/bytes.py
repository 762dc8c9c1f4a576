"""Finds the activations that a graph keeps in 8 bits, and the smoothing before an int8 product."""

from dataclasses import replace

import numpy as np

from infersweep_tvm.frontend.nodes import Node, constant_node
from infersweep_tvm.kernels.integers import MOST_DEPTH
from infersweep_tvm.kernels.storage import Affine

_VIEWS = ("reshape", "squeeze", "expand_dims", "flatten", "permute_dims", "strided_slice")
_COPIES = ("nn.max_pool2d", "concat")
"""These give the same result on bytes as on the values that the bytes stand for."""


def in_bytes(node: Node, known: dict[object, Node | None]) -> Node | None:
    """For a dequantize that undoes a quantize: a float node that is stored in bytes.

    `known` keeps the nodes that were made for earlier calls.
    """
    affine = _affine(node) if node.op == "dequantize" and node.dtype == "float32" else None
    return affine and _as_floats(node.args[0], affine, known)


def _as_floats(node: Node, affine: Affine, known: dict[object, Node | None]) -> Node | None:
    def stored(value: Node) -> Node:
        return Node("identity", [value], node.shape, "float32", affine=affine)

    if (node, affine) not in known:
        found = None
        if node.op == "quantize" and _affine(node) == affine and node.args[0].dtype == "float32":
            found = stored(node.args[0])
        elif node.op in _VIEWS + _COPIES:
            twins = [twin for one in node.args if (twin := _as_floats(one, affine, known))]
            if len(twins) == len(node.args):
                twin = replace(node, args=twins, dtype="float32", users=[])
                found = twin if node.op in _VIEWS else stored(twin)
        known[node, affine] = found if all(node.shape) and node.shape else None
    return known[node, affine]


def _affine(node: Node) -> Affine | None:
    """Signed bytes are stored with 128 added."""
    scale, zero = (one.scalar for one in node.args[1:])
    dtype = (node if node.op == "quantize" else node.args[0]).dtype
    if not scale or scale < 0 or zero is None or dtype not in ("int8", "uint8"):
        return None
    return Affine(scale, int(zero) + 128 * (dtype == "int8"))


def with_smoothing(matmul: Node) -> Node:
    """Leaves a factor and an offset for each input column to the code that quantizes the input."""
    offsetting, depth = matmul.args[0], matmul.args[1].shape[0]
    if offsetting.op != "add" or (scaling := offsetting.args[0]).op != "multiply":
        return matmul
    value, seconds = scaling.args[0], (one.args[1].constant for one in (scaling, offsetting))
    parts = [part for part in seconds if part is not None and part.shape == (depth,)]
    fits = value.shape == offsetting.shape and len(value.shape) > 1 and depth <= MOST_DEPTH
    is_norm = value.op == "normalise"  # the two are then its own, and its epilogue does them
    if fits and not is_norm and len(parts) == 2:
        matmul.args[0], matmul.smoothing = value, constant_node(np.concatenate(parts))
    return matmul
