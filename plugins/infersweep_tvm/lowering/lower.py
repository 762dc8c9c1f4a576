"""Turns a graph into a program: a launch for each fused group, and copies where layouts clash."""

import math
from collections.abc import Sequence

import numpy as np

from infersweep.serving.tensors import Shape
from infersweep_tvm.frontend.graph import Graph
from infersweep_tvm.frontend.nodes import Node
from infersweep_tvm.kernels.attention import Attention
from infersweep_tvm.kernels.elementwise import Elementwise
from infersweep_tvm.kernels.formula import Formula, Operand, Terms
from infersweep_tvm.kernels.integers import IntegerWeights
from infersweep_tvm.kernels.layout import Layout, channels_last
from infersweep_tvm.kernels.product import Product
from infersweep_tvm.kernels.storage import Affine, Blocks
from infersweep_tvm.kernels.workload import Types, Workload
from infersweep_tvm.lowering import blocks, rules
from infersweep_tvm.lowering.fusion import Group, fuse
from infersweep_tvm.lowering.program import Launch, Program, Stock, Tensor, View
from infersweep_tvm.lowering.rules import Choice

_ROUGH = {"erf": "rough_erf", "nn.gelu": "rough_nn.gelu"}


def lower(graph: Graph) -> Program:
    return _Lowering(graph).program


class _Lowering:
    def __init__(self, graph: Graph) -> None:
        self.program = Program(functions=graph.functions)
        self.views: dict[Node, View] = {}
        self.copies: dict[object, View] = {}
        self.rows: dict[Node, View] = {}
        self.rough: set[Tensor] = set()
        """The results of products whose inputs are quantized as the model runs."""
        groups = fuse(graph, {node for node in graph.nodes if rules.rule_for(node)})
        for node in graph.nodes:
            if node not in groups:
                self.views[node] = self._lower_alone(node)
            elif groups[node].root is node:
                self.views[node] = self._lower_group(groups[node])
        self.program.inputs = {name: self.view(node).tensor for name, node in graph.inputs.items()}
        self.program.outputs = {name: self._plain(node) for name, node in graph.outputs.items()}
        self.program.checks = [(message, self._plain(flag)) for message, flag in graph.checks]
        blocks.drop_unread_floats(self.program)

    def view(self, node: Node) -> View:
        return self.views[node]

    def dense(self, node: Node, order: Sequence[int] | None = None) -> View:
        return self._copied(node, Layout.dense(node.shape, order), self.view(node).tensor.affine)

    def _plain(self, node: Node) -> View:
        """As a stock operator or the caller takes it: row-major, and not in bytes."""
        return self._copied(node, Layout.dense(node.shape), None)

    def _copied(self, node: Node, wanted: Layout, affine: Affine | None) -> View:
        view = self.view(node)
        is_whole = math.prod(view.tensor.shape) == wanted.size
        if view.layout == wanted and is_whole and view.tensor.affine == affine:
            return view
        if (key := (node, wanted, affine)) not in self.copies:
            if node.constant is not None:
                packed = np.ascontiguousarray(node.constant.transpose(wanted.order))
                self.copies[key] = View(Tensor(packed.shape, constant=packed), wanted)
            else:
                choice = _elementwise(node.shape, wanted.order, [view.layout])
                self.copies[key] = self._launch(choice, node.shape, [view], (), affine)
        return self.copies[key]

    def in_blocks(self, node: Node, smoothing: Node | None) -> tuple[list[View], Blocks]:
        """The node's bytes and scales. Its own kernel writes them if it can, or else a copy."""
        view, factors = self.view(node), smoothing.constant if smoothing else None
        if not (twin := blocks.add_twin(self.program, view, factors)):
            if node not in self.rows:
                choice = Choice(
                    Elementwise(view.layout.size // node.shape[-1], node.shape[-1]),
                    [],
                    range(len(node.shape)),
                )
                self.rows[node] = self._launch(choice, node.shape, [view], ())
            if not (twin := blocks.add_twin(self.program, view := self.rows[node], factors)):
                del self.rows[node]  # that copy was smoothed for another layer
                return self.in_blocks(node, smoothing)
        return [View(twin.values, view.layout), View(twin.scales, view.layout)], twin.blocks

    def contiguous(self, node: Node, axis: int) -> View:
        layout = self.view(node).layout
        if layout.is_contiguous(axis):
            return self.view(node)
        return self.dense(node, [*(other for other in layout.order if other != axis), axis])

    def _lower_alone(self, node: Node) -> View:
        if node.args and node.is_float:
            source = self.view(node.args[0])
            if node.op == "reshape" and not rules.moved(node, source.layout):
                source = self.dense(node.args[0], rules.order_to_reshape(node, source.layout))
            if layout := rules.moved(node, source.layout):
                return View(source.tensor, layout)
        tensor = Tensor(node.shape, node.dtype, node.constant)
        if node.op not in ("input", "constant"):
            self.program.steps.append(Stock(node.expr, [self._plain(a) for a in node.args], tensor))
        return View(tensor, Layout.dense(node.shape))

    def _lower_group(self, group: Group) -> View:
        shape, affine = group.root.shape, group.root.affine
        if group.anchor:
            choice = self._choose(group, group.anchor)
            operands, terms = self._terms(group, choice.order)
            if not isinstance(choice.weights, IntegerWeights):
                return self._launch(choice, shape, operands, terms, affine)
            # What follows an int8 product need be no more exact than that product.
            terms = tuple((_ROUGH.get(name, name), numbers) for name, numbers in terms)
            view = self._launch(choice, shape, operands, terms, affine)
            if isinstance(kernel := choice.kernel, Product) and kernel.is_dynamic:
                self.rough.add(view.tensor)
            return view
        views = [self.view(node) for node in _operands(group) if node.constant is None]
        if affine and not group.computes and views and views[0].tensor.affine == affine:
            return views[0]
        largest = max(
            (view.layout for view in views), key=lambda one: one.size, default=Layout.dense(shape)
        )
        order = largest.broadcast(shape).order if largest.shape == shape else range(len(shape))
        if affine and any(user.op.startswith("nn.conv") for user in group.root.users):
            order = channels_last(len(shape))
        operands, terms = self._terms(group, order)
        choice = _elementwise(shape, order, [operand.layout for operand in operands])
        return self._launch(choice, shape, operands, terms, affine)

    def _choose(self, group: Group, anchor: Node) -> Choice:
        if group.gate:
            return rules.convolution(anchor, self, group.gate)
        if group.scores and group.scores.anchor:
            rank = len(anchor.shape)
            inputs = [self.view(node) for node in (*group.scores.anchor.args, anchor.args[1])]
            queries, keys, values = (_with_heads(view.layout) for view in inputs)
            operands, terms = self._terms(group.scores, range(rank))
            scores = _formula(group.scores.root.shape, range(rank), keys.shape[3], operands, terms)
            order = (0, 2, 1, 3) if rank == 4 else (0, 1, 2)
            is_rough = all(view.tensor in self.rough for view in inputs)
            kernel = Attention(queries, keys, values, scores, integers=is_rough)
            return Choice(kernel, inputs + operands, order)
        rule = rules.rule_for(anchor)
        assert rule
        return rule(anchor, self)

    def _terms(self, group: Group, order: Sequence[int]) -> tuple[list[View], Terms]:
        nodes, rank = _operands(group), len(group.root.shape)
        number = {node: index for index, node in enumerate([group.anchor, *nodes, *group.terms])}
        terms = tuple(
            (term.op, tuple(number[a] if a.scalar is None else a.scalar for a in term.args))
            for term in group.terms
        )

        def operand(node: Node) -> View:
            """A constant is laid out as it will be read."""
            missing = rank - len(node.shape)
            constant_order = [axis - missing for axis in order if axis >= missing]
            return self.view(node) if node.constant is None else self.dense(node, constant_order)

        return [operand(node) for node in nodes], terms

    def _launch(
        self,
        choice: Choice,
        shape: Shape,
        operands: list[View],
        terms: Terms,
        affine: Affine | None = None,
    ) -> View:
        output = Tensor((math.prod(shape),), affine=affine)
        inputs, tensors = ([view.tensor for view in views] for views in (choice.inputs, operands))
        numbered = list(enumerate([*inputs, *tensors, output]))
        workload = Workload(
            choice.kernel,
            _formula(shape, choice.order, choice.kernel.columns, operands, terms),
            inputs=tuple(math.prod(tensor.shape) for tensor in inputs),
            weights=None if choice.weights is None else choice.weights.shape,
            operands=tuple(math.prod(tensor.shape) for tensor in tensors),
            output=output.shape[0],
            types=Types(
                affine=tuple(number for number, one in numbered if one.affine),
                in_blocks=tuple(number for number, one in numbered if one.dtype == "uint8"),
            ),
        )
        self.program.steps.append(Launch(workload, inputs, choice.weights, tensors, output))
        return View(output, Layout.dense(shape, choice.order))


def _operands(group: Group) -> list[Node]:
    arguments = dict.fromkeys(argument for term in group.terms for argument in term.args)
    inside = {group.anchor, *group.terms}
    return [node for node in arguments if node not in inside and node.scalar is None]


def _formula(
    shape: Shape, order: Sequence[int], columns: int, operands: list[View], terms: Terms
) -> Formula:
    split = next(
        i for i in range(len(shape) + 1) if math.prod(shape[a] for a in order[i:]) == columns
    )
    places = []
    for view in operands:
        layout = view.layout.broadcast(shape)
        ((_, column_stride),) = layout.axes(order[split:]) or ((1, 0),)
        places.append(Operand(layout.axes(order[:split]), column_stride, layout.offset))
    return Formula(tuple(places), terms)


def _elementwise(shape: Shape, order: Sequence[int], layouts: list[Layout]) -> Choice:
    """An element-wise kernel with the longest rows that all operands can read with one stride."""
    split = 0
    while any(len(layout.broadcast(shape).axes(order[split:])) > 1 for layout in layouts):
        split += 1
    width = math.prod(shape[axis] for axis in order[split:])
    return Choice(Elementwise(math.prod(shape) // width, width), [], order)


def _with_heads(layout: Layout) -> Layout:
    if len(layout.shape) == 4:
        return layout
    (batch, *sizes), (stride, *strides) = layout.shape, layout.strides
    return Layout((batch, 1, *sizes), (stride, 0, *strides), layout.offset)
