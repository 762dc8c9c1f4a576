"""Turns a graph into a program: a launch for each fused group, and copies where layouts clash."""

import math
from collections.abc import Sequence

import numpy as np

from infersweep.serving.tensors import Shape
from infersweep_tvm.frontend.graph import Graph, Node
from infersweep_tvm.kernels.attention import Attention
from infersweep_tvm.kernels.base import Workload
from infersweep_tvm.kernels.elementwise import Elementwise
from infersweep_tvm.kernels.formula import Formula, Operand, Terms
from infersweep_tvm.kernels.layout import Layout
from infersweep_tvm.lowering import rules
from infersweep_tvm.lowering.fusion import Group, fuse
from infersweep_tvm.lowering.program import Launch, Program, Stock, Tensor, View
from infersweep_tvm.lowering.rules import Choice


def lower(graph: Graph) -> Program:
    return _Lowering(graph).program


class _Lowering:
    def __init__(self, graph: Graph) -> None:
        self.program = Program(functions=graph.functions)
        self.views: dict[Node, View] = {}
        self.copies: dict[tuple[Node, Layout], View] = {}
        groups = fuse(graph, {node for node in graph.nodes if rules.rule_for(node)})
        for node in graph.nodes:
            if node not in groups:
                self.views[node] = self._lower_alone(node)
            elif groups[node].root is node:
                self.views[node] = self._lower_group(groups[node])
        self.program.inputs = {name: self.view(node).tensor for name, node in graph.inputs.items()}
        self.program.outputs = {name: self.dense(node) for name, node in graph.outputs.items()}
        self.program.checks = [(message, self.dense(flag)) for message, flag in graph.checks]

    def view(self, node: Node) -> View:
        return self.views[node]

    def dense(self, node: Node, order: Sequence[int] | None = None) -> View:
        view, wanted = self.view(node), Layout.dense(node.shape, order)
        if view.layout == wanted and math.prod(view.tensor.shape) == wanted.size:
            return view
        if (node, wanted) not in self.copies:
            if node.constant is not None:
                packed = np.ascontiguousarray(node.constant.transpose(wanted.order))
                copy = View(Tensor(packed.shape, constant=packed), wanted)
            else:
                choice = _elementwise(node.shape, wanted.order, [view.layout])
                copy = self._launch(choice, node.shape, [view], ())
            self.copies[node, wanted] = copy
        return self.copies[node, wanted]

    def contiguous(self, node: Node, axis: int) -> View:
        layout = self.view(node).layout
        if layout.is_contiguous(axis):
            return self.view(node)
        return self.dense(node, [*(other for other in layout.order if other != axis), axis])

    def _lower_alone(self, node: Node) -> View:
        if node.args and node.is_float:
            source = self.view(node.args[0])
            if node.op == "reshape" and not rules.moved(node, source.layout):
                source = self.dense(node.args[0])
            if layout := rules.moved(node, source.layout):
                return View(source.tensor, layout)
        tensor = Tensor(node.shape, node.dtype, node.constant)
        if node.op not in ("input", "constant"):
            self.program.steps.append(Stock(node.expr, [self.dense(a) for a in node.args], tensor))
        return View(tensor, Layout.dense(node.shape))

    def _lower_group(self, group: Group) -> View:
        shape = group.root.shape
        if group.anchor:
            choice = self._choose(group, group.anchor)
            return self._launch(choice, shape, *self._terms(group, choice.order))
        computed = [self.view(node).layout for node in _operands(group) if node.constant is None]
        largest = max(computed, key=lambda layout: layout.size, default=Layout.dense(shape))
        order = largest.broadcast(shape).order if largest.shape == shape else range(len(shape))
        operands, terms = self._terms(group, order)
        choice = _elementwise(shape, order, [operand.layout for operand in operands])
        return self._launch(choice, shape, operands, terms)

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
            return Choice(Attention(queries, keys, values, scores), inputs + operands, order)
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

    def _launch(self, choice: Choice, shape: Shape, operands: list[View], terms: Terms) -> View:
        output = Tensor((math.prod(shape),))
        inputs, tensors = ([view.tensor for view in views] for views in (choice.inputs, operands))
        workload = Workload(
            choice.kernel,
            _formula(shape, choice.order, choice.kernel.columns, operands, terms),
            inputs=tuple(math.prod(tensor.shape) for tensor in inputs),
            weights=None if choice.weights is None else choice.weights.shape,
            operands=tuple(math.prod(tensor.shape) for tensor in tensors),
            output=output.shape[0],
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
