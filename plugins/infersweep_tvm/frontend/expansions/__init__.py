"""Rewrites the operators that TVM's importer lacks or gets wrong into ones that it reads."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import onnx.inliner

from infersweep.onnx_file import graph_inputs, subgraphs
from infersweep_onnx import MODEL
from infersweep_onnx.files import opset, replace_nodes, save
from infersweep_onnx.rewrites import make_static
from infersweep_tvm.frontend.expansions import loops, operators, quantized, recurrent
from infersweep_tvm.frontend.expansions.writer import Facts, Rule, Writer
from infersweep_tvm.library import imported_operators

_RULES = quantized.RULES | recurrent.RULES | operators.RULES
_MOST_ROUNDS = 8
_BETTER_INLINED = {
    "Attention",
    "GroupNormalization",
    "MeanVarianceNormalization",
    "RMSNormalization",
}
"""TVM imports these, but not all of their cases."""


def expanded(model: onnx.ModelProto) -> onnx.ModelProto:
    """The same graph, with its shapes still fixed and its constants still folded."""
    for _ in range(_MOST_ROUNDS):  # a function's or a loop's body may need all this again
        before, functions = _operators(model), _functions(model)
        if functions:
            inlined = onnx.inliner.inline_selected_functions(_typed(model), functions, False, True)
            model = _folded(inlined)
        elif "Scan" in before:
            model = _folded(_rewritten(model, {"Scan": loops.unrolled}))
        elif "Shape" in before:  # ONNX Runtime inlines some functions only after it has folded
            model = _folded(model)
        if _operators(model) == before:
            break
    return _rewritten(model, _RULES)


def _operators(model: onnx.ModelProto) -> Counter[str]:
    return Counter(node.op_type for node in model.graph.node)


def _rewritten(model: onnx.ModelProto, rules: Mapping[str, Rule]) -> onnx.ModelProto:
    facts, nodes, graph = Facts(model), [], model.graph
    for node in graph.node:
        writer, rule = Writer(facts, node), rules.get(node.op_type)
        results = rule and rule(writer)
        nodes += writer.giving(results) if results else [node]
    replace_nodes(graph, _needed(graph, nodes))
    return model


def _typed(model: onnx.ModelProto) -> onnx.ModelProto:
    """The inliner needs the type of each of a function's inputs, of the constant ones too."""
    model = onnx.shape_inference.infer_shapes(model)
    for one in model.graph.initializer:
        model.graph.value_info.append(
            onnx.helper.make_tensor_value_info(one.name, one.data_type, one.dims)
        )
    return model


def _functions(model: onnx.ModelProto) -> list[tuple[str, str]]:
    """The operators that ONNX itself defines in terms of others."""
    used = {node.op_type for node in model.graph.node if node.domain in ("", "ai.onnx")}
    wanted = (used - imported_operators() - _RULES.keys()) | (used & _BETTER_INLINED)
    known = (name for name in sorted(wanted) if onnx.defs.has(name, opset(model) or 1))
    schemas: Any = (onnx.defs.get_schema(name, opset(model) or 1) for name in known)
    return [("", s.name) for s in schemas if s.has_function or s.has_context_dependent_function]


def _folded(model: onnx.ModelProto) -> onnx.ModelProto:
    shapes = {
        name: tuple(map(int, spec.dims or ())) for name, spec in graph_inputs(model.graph).items()
    }
    with TemporaryDirectory() as scratch:
        save(model, folder := Path(scratch))
        make_static(folder, model=folder, shapes=shapes)
        return onnx.load(folder / MODEL)


def _needed(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    wanted, kept = {value.name for value in graph.output}, []
    for node in reversed(nodes):
        if wanted.intersection(node.output) or subgraphs(node):
            wanted.update(filter(None, node.input))
            kept.append(node)
    return kept[::-1]
