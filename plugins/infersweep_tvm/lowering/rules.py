"""Which kernel serves which operator. Rules match operators and their sizes, never a model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol

import numpy as np

from infersweep.serving.tensors import Shape
from infersweep_tvm.frontend.nodes import Node
from infersweep_tvm.kernels.base import Kernel, Weights
from infersweep_tvm.kernels.convolution import Convolution, Window
from infersweep_tvm.kernels.elementwise import Concatenation
from infersweep_tvm.kernels.formula import Operand
from infersweep_tvm.kernels.integers import MOST_DEPTH, Integers, IntegerWeights
from infersweep_tvm.kernels.layout import Layout, channels_last
from infersweep_tvm.kernels.product import Product
from infersweep_tvm.kernels.reductions import ColumnMean, Rowwise
from infersweep_tvm.kernels.sliding import Sliding
from infersweep_tvm.kernels.steps import safe_words
from infersweep_tvm.kernels.storage import BLOCK_ZERO, Affine, Blocks
from infersweep_tvm.lowering.program import View


class Views(Protocol):
    def view(self, node: Node) -> View: ...

    def dense(self, node: Node, order: Sequence[int] | None = None) -> View: ...

    def contiguous(self, node: Node, axis: int) -> View: ...

    def in_blocks(self, node: Node, smoothing: Node | None) -> tuple[list[View], Blocks]: ...


@dataclass(frozen=True)
class Choice:
    kernel: Kernel
    inputs: list[View]
    order: Sequence[int]
    """The output's axes as they will lie in memory."""
    weights: Weights | IntegerWeights | None = None


Rule = Callable[[Node, Views], Choice]


def rule_for(node: Node) -> Rule | None:
    if not node.is_float or not node.shape:
        return None
    if node.op in ("nn.conv1d", "nn.conv2d", "nn.conv3d"):
        return convolution if node.args[1].constant is not None else None
    if node.op == "matmul":
        return _matmul if all(len(argument.shape) > 1 for argument in node.args) else None
    if node.op in ("nn.max_pool2d", "nn.avg_pool2d"):
        counts_overhang = node.attrs.ceil_mode and node.attrs.count_include_pad
        return None if counts_overhang else _pool
    others = {"nn.softmax": _softmax, "normalise": _softmax, "mean": _mean, "concat": _concat}
    return others.get(node.op)


def moved(node: Node, layout: Layout) -> Layout | None:
    """The layout of an operator's result, if it only rearranges its input."""
    rank = len(layout.shape)
    if node.op in ("reshape", "squeeze", "expand_dims", "flatten"):
        return layout.reshaped(node.shape)
    if node.op == "broadcast_to":
        return layout.broadcast(node.shape)
    if node.op == "permute_dims":
        return layout.transposed([axis % rank for axis in node.attrs.axes or range(rank)[::-1]])
    if node.op == "strided_slice":
        axes, *bounds = ([int(item.value) for item in part.fields] for part in node.expr.args[1:])
        for axis, *limits in zip(axes, *bounds, strict=True):
            layout = layout.sliced(axis, range(layout.shape[axis])[slice(*limits)])
        return layout if layout.shape == node.shape and min(layout.strides) >= 0 else None
    return None


def order_to_reshape(node: Node, source: Layout) -> Sequence[int] | None:
    """How to lay out the copy that a reshape needs. A channel shuffle keeps channels last."""
    rank, kept = len(source.shape), len(node.shape) - 2
    order = (0, *range(rank - kept, rank), *range(1, rank - kept))
    keeps_pixels = kept > 0 and rank > kept + 1 and source.shape[-kept:] == node.shape[2:]
    if keeps_pixels and source.shape[0] == node.shape[0] and source.order[-1] < rank - kept:
        return order
    return None


def convolution(node: Node, views: Views, gate: tuple[Node, Node] | None = None) -> Choice:
    image, weights = gate[0] if gate else node.args[0], node.args[1]
    window, order = _window(node, weights.shape[2:]), channels_last(len(node.shape))
    groups, filters = int(node.attrs.groups), node.shape[1]
    if node.op == "nn.conv2d" and groups == filters == image.shape[1] > 1:
        source = views.contiguous(image, 1)
        return Choice(Sliding("weighted", source.layout, window), [source], order, weights.constant)
    stored = views.view(image).tensor.affine
    integers = None if gate or not stored else _integer_weights(weights, stored)
    # Few floats work in any layout. Many channels must be contiguous, or each costs a cache line.
    inputs = [views.contiguous(image, 1) if image.shape[1] > 4 else views.view(image)]
    if integers and image.shape[1] > groups:
        source = views.contiguous(image, 1)
        kernel = Convolution(source.layout, window, filters, groups)
        runs = kernel.matrices(integers.values).reshape(
            -1, kernel.direct.depth[-1][0], filters // groups
        )
        return Choice(
            replace(kernel, integers=Integers(safe_words(runs))), [source], order, integers
        )
    factors = None
    if gate:
        inputs.append(views.view(gate[1]))
        layout = inputs[1].layout
        factors = Operand(layout.axes([0]), layout.strides[1], layout.offset)
    kernel = Convolution(inputs[0].layout, window, filters, groups, factors)
    return Choice(kernel, inputs, order, weights.constant)


def _integer_weights(node: Node, stored: Affine) -> IntegerWeights | None:
    """The weights for an input that is stored so. None if the layer must stay in float."""
    if not (weights := node.integers) or weights.size // len(weights.scales) > MOST_DEPTH:
        return None
    return IntegerWeights(weights.values, weights.scales * np.float32(stored.scale), stored.zero)


def _window(node: Node, size: Shape) -> Window:
    attrs = node.attrs
    strides, dilation, padding = (
        tuple(map(int, v)) for v in (attrs.strides, attrs.dilation, attrs.padding)
    )
    return Window(size, strides, dilation, padding[: len(size)], node.shape[2:])


def _pool(node: Node, views: Views) -> Choice:
    kind: Literal["max", "mean", "mean with padding"] = "max"
    if node.op == "nn.avg_pool2d":
        kind = "mean with padding" if node.attrs.count_include_pad else "mean"
    source, window = views.contiguous(node.args[0], 1), _window(node, tuple(node.attrs.pool_size))
    return Choice(Sliding(kind, source.layout, window), [source], channels_last(4))


def _integer_matmul(node: Node, views: Views) -> Choice | None:
    left, right = node.args[:2]
    (depth, width), stored, blocks = (
        right.shape,
        None if node.smoothing else views.view(left).tensor.affine,
        None,
    )
    if not (weights := _integer_weights(right, stored or Affine(1, BLOCK_ZERO))):
        return None
    if stored:
        inputs = [views.contiguous(left, len(left.shape) - 1)]
    else:
        inputs, blocks = views.in_blocks(left, node.smoothing)
    layout, runs = (
        inputs[0].layout,
        weights.values.reshape(-1, blocks.size if blocks else depth, width),
    )
    rows, integers = layout.axes(range(len(left.shape) - 1)), Integers(safe_words(runs), blocks)
    kernel = Product(rows, ((depth, 1),), width, layout.offset, integers=integers)
    return Choice(kernel, inputs, range(len(node.shape)), weights.with_values(weights.values[None]))


def _matmul(node: Node, views: Views) -> Choice:
    if node.args[1].integers and (choice := _integer_matmul(node, views)):
        return choice
    left, right = views.view(node.args[0]), node.args[1]
    *batch, rows, width = node.shape
    depth, rank = right.shape[-2], len(node.shape)
    a = left.layout.broadcast((*batch, rows, depth))
    if right.constant is not None and math.prod(right.shape[:-2]) == 1:
        kernel = Product(a.axes(range(rank - 1)), a.axes([-1]), width, a.offset)
        return Choice(kernel, [left], range(rank), right.constant.reshape(1, depth, width))
    columns = views.contiguous(right, len(right.shape) - 1)
    b = columns.layout.broadcast((*batch, depth, width))
    where = Operand((*b.axes(range(rank - 2)), (depth, b.strides[-2])), 1, b.offset)
    kernel = Product(
        a.axes([-2]), a.axes([-1]), width, a.offset, a.axes(range(rank - 2)), right=where
    )
    return Choice(kernel, [left, columns], range(rank))


def _softmax(node: Node, views: Views) -> Choice:
    is_softmax = node.op == "nn.softmax"
    axis = (node.attrs.axis if is_softmax else -1) % len(node.shape)
    source = views.contiguous(node.args[0], axis)
    layout = source.layout
    others = [other for other in layout.order if other != axis]
    kind: Literal["softmax", "attention weights", "normalise"] = "normalise"
    if is_softmax:
        kind = "attention weights" if _feeds_only_matmuls(node) else "softmax"
    epsilon = 0 if is_softmax else float(node.attrs.epsilon)
    kernel = Rowwise(kind, layout.axes(others), node.shape[axis], layout.offset, epsilon)
    return Choice(kernel, [source], [*others, axis])


def _feeds_only_matmuls(node: Node) -> bool:
    return bool(node.users) and all(
        user.op == "matmul"
        or (user.op in ("reshape", "permute_dims") and _feeds_only_matmuls(user))
        for user in node.users
    )


def _mean(node: Node, views: Views) -> Choice:
    source = views.view(node.args[0])
    rank = len(source.layout.shape)
    over = {axis % rank for axis in node.attrs.axis or range(rank)}
    kept = [axis for axis in source.layout.order if axis not in over]
    reduced = [axis for axis in source.layout.order if axis in over]
    order = [*reduced, *kept] if node.attrs.keepdims else [sorted(kept).index(a) for a in kept]
    layout = source.layout
    if kept and layout.strides[kept[-1]] == 1:
        width = layout.shape[kept[-1]]
        kernel = ColumnMean(layout.axes(kept[:-1]), layout.axes(reduced), width, layout.offset)
        return Choice(kernel, [source], order)
    count = math.prod(layout.shape[axis] for axis in over)
    if layout.axes(reduced) != ((count, 1),):
        source = views.dense(node.args[0], [*kept, *reduced])
    return Choice(
        Rowwise("mean", source.layout.axes(kept), count, source.layout.offset), [source], order
    )


def _concat(node: Node, views: Views) -> Choice:
    largest = max(node.args, key=lambda part: math.prod(part.shape))
    axis, order = node.attrs.axis % len(node.shape), views.view(largest).layout.order
    parts = [views.dense(part, order) for part in node.args]
    rows = math.prod(node.shape[outer] for outer in order[: order.index(axis)])
    widths = tuple(part.layout.size // rows for part in parts)
    return Choice(Concatenation(rows, widths), parts, order)
