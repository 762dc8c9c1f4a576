"""Reads an ONNX model through Relax into a graph of plain nodes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from infersweep.serving.tensors import Shape
from infersweep_tvm.frontend.bytes import in_bytes, with_smoothing
from infersweep_tvm.frontend.expansions import expanded
from infersweep_tvm.frontend.importer import import_onnx, static_shape
from infersweep_tvm.frontend.nodes import Node, constant_node
from infersweep_tvm.frontend.weights import take_weights
from infersweep_tvm.library import relax, tvm

_DISCONTINUOUS = (
    *("argmax", "argmin", "astype", "ceil", "equal", "floor", "floor_divide", "floor_mod"),
    *("greater", "greater_equal", "less", "less_equal", "mod", "not_equal", "round", "sign"),
    *("topk", "trunc"),
)
"""With these operators, the last bit of an argument can change the whole result."""
_INEXACT = (
    *("erf", "exp", "matmul", "mean", "nn.conv1d", "nn.conv2d", "nn.conv3d", "nn.layer_norm"),
    *("nn.softmax", "sigmoid", "tanh"),
)
"""Runtimes differ in the last bit of these operators even on identical inputs."""


@dataclass(frozen=True)
class Graph:
    inputs: dict[str, Node]
    outputs: dict[str, Node]
    nodes: list[Node]
    """In topological order."""
    checks: list[tuple[str, Node]]
    """Error messages, each with the flag that triggers it."""
    functions: dict[str, Any]
    """The TIR functions that the importer generated, as for Pad."""


def read_graph(path: Path, shared: Callable[[Any], Any] = np.asarray) -> Graph:
    """`shared` may swap a constant for an equal one that is already in memory."""
    return graph_of(expanded(onnx.load(path)), shared)


def graph_of(model: onnx.ModelProto, shared: Callable[[Any], Any] = np.asarray) -> Graph:
    weights = take_weights(model.graph)
    module, messages = import_onnx(model)
    main = module["main"]
    known = {var: Node("input", [], *_type_of(var)) for var in main.params}
    inputs = {v.name: known[var] for v, var in zip(model.graph.input, main.params, strict=True)}
    for name, integers in weights.items():
        node, is_matrix = inputs.pop(name), len(integers.shape) == 2
        node.op, node.integers = "constant", integers.with_values(shared(integers.values))
        by_output = integers.scales.reshape(-1, *[1] * (0 if is_matrix else len(node.shape) - 1))
        node.constant = shared(integers.values * by_output)

    def node_for(expr: Any) -> Node:
        if isinstance(expr, relax.Var):
            return known[expr]
        if isinstance(expr, tvm.ir.GenericConst):
            return constant_node(shared(expr.value.numpy()))
        op = expr.op.name.removeprefix("relax.") if isinstance(expr, relax.Call) else "tuple"
        return Node(op, [node_for(t) for t in _tensors(expr)], *_type_of(expr), expr)

    for binding in (binding for block in main.body.blocks for binding in block.bindings):
        if isinstance(binding, relax.MatchCast):
            raise ValueError("Its shapes depend on the data")
        known[binding.var] = node_for(binding.value)
    result = node_for(main.body.body)
    names = [output.name for output in model.graph.output]
    results = _simplify_graph(result.args if len(names + messages) > 1 else [result])
    outputs = dict(zip(names, results[: len(names)], strict=True))
    checks = list(zip(messages, results[len(names) :], strict=True))
    nodes = _topological_order([*inputs.values(), *results])
    for node in nodes:
        for argument in node.args:
            argument.users.append(node)
    functions = {
        name.name_hint: f for name, f in module.functions_items() if name.name_hint != "main"
    }
    return Graph(inputs, outputs, nodes, checks, functions)


def with_arguments(expr: Any, next_argument: Callable[[], Any], adopt: Callable[[Any], Any]) -> Any:
    """Rebuilds a Relax expression on new tensors. Functions that it calls go through `adopt`."""
    if isinstance(expr, tvm.ir.GlobalVar):
        return adopt(expr)
    if isinstance(expr, relax.Var | tvm.ir.GenericConst) and not _is_number(expr):
        return next_argument()
    if isinstance(expr, relax.Tuple):
        return relax.Tuple([with_arguments(part, next_argument, adopt) for part in expr.fields])
    if isinstance(expr, relax.TupleGetItem):
        return relax.TupleGetItem(next_argument(), expr.index)
    if isinstance(expr, relax.Call):
        arguments = [with_arguments(argument, next_argument, adopt) for argument in expr.args]
        return relax.Call(expr.op, arguments, expr.attrs, expr.ty_args)
    return expr


def _tensors(expr: Any) -> Iterator[Any]:
    if isinstance(expr, relax.Var | tvm.ir.GenericConst) and not _is_number(expr):
        yield expr
    elif isinstance(expr, relax.TupleGetItem):
        yield expr.tuple_value
    elif isinstance(expr, relax.Tuple | relax.Call):
        for part in expr.fields if isinstance(expr, relax.Tuple) else expr.args:
            yield from _tensors(part)


def _is_number(expr: Any) -> bool:
    return isinstance(expr.ty, tvm.ir.PrimType)


def _type_of(expr: Any) -> tuple[Shape, str]:
    if not isinstance(expr.ty, relax.TensorType):
        return (), "tuple"
    if (shape := static_shape(expr)) is None:
        raise ValueError("Its shapes depend on the data")
    return shape, str(expr.ty.dtype)


def _simplify_graph(results: list[Node]) -> list[Node]:
    stored, simplified = dict[object, Node | None](), dict[Node, Node]()
    nodes = _topological_order(results)
    for node in reversed(nodes):
        is_discontinuous = node.op in _DISCONTINUOUS and not (
            node.op == "astype" and "float" in node.dtype
        )
        for argument in node.args:
            argument.exact |= is_discontinuous or (node.exact and node.op not in _INEXACT)
    for node in nodes:
        node.args = [simplified[argument] for argument in node.args]
        simplified[node] = in_bytes(node, stored) or _simplified(node)
    return [simplified[node] for node in results]


def _simplified(node: Node) -> Node:
    """Rewrites an operator into the forms that the kernels and epilogues support."""

    def like(op: str, *args: Node) -> Node:
        return Node(op, list(args), node.shape, node.dtype, node.expr, exact=node.exact)

    if not node.is_float or not node.args:
        return node
    first, last = node.args[0], node.args[-1]
    if node.op == "divide" and last.constant is not None and not node.exact:
        sizes = abs(last.constant)
        if np.all((sizes > 1e-30) & (sizes < 1e30)):
            return like("multiply", first, constant_node(1 / last.constant))
    if node.op == "power" and last.scalar in (2, 3):
        square = like("square", first)
        return square if last.scalar == 2 else like("multiply", square, first)
    if node.op == "clip":
        return like(
            "clip", first, *(constant_node(float(bound.value)) for bound in node.expr.args[1:])
        )
    if node.op == "nn.leakyrelu":
        return like(node.op, first, constant_node(float(node.attrs.alpha)))
    if node.op == "nn.layer_norm" and [a % len(node.shape) for a in node.attrs.axes] == [
        len(node.shape) - 1
    ]:
        return like("add", like("multiply", like("normalise", first), node.args[1]), last)
    if node.op == "matmul" and last.integers:
        return with_smoothing(node)
    if node.op == "matmul" and last.constant is None:  # scale the scores, not queries and keys
        for side, factor in enumerate(node.args):
            is_scaled = factor.op == "multiply" and factor.args[1].scalar is not None
            if is_scaled and factor.args[0].shape == factor.shape:
                node.args[side] = factor.args[0]
                return like("multiply", _simplified(node), factor.args[1])
    return node


def _topological_order(roots: list[Node]) -> list[Node]:
    """The nodes that the roots depend on, in depth-first post-order."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, ready = stack.pop()
        if ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack += [(node, True), *((argument, False) for argument in reversed(node.args))]
    return order
