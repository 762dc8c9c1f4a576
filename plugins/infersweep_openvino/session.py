"""Runs an OpenVINO model. Its weights are stored once, and each gear is compiled when needed."""

import json
import os
from pathlib import Path
from typing import Any

os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")  # else importing it sends a report

import numpy as np
import openvino
from openvino import opset13 as ops

from infersweep.serving.tensors import Arrays, RefusedError, TensorSpec, gear_of

__all__ = ["DESCRIPTION", "MODEL", "OpenVinoSession", "openvino"]
MODEL, DESCRIPTION = "model.xml", "model.json"
_INT32 = np.iinfo(np.int32)
_INDEXING = ("Gather", "GatherElements", "GatherND", "ScatterElementsUpdate", "ScatterNDUpdate")


class OpenVinoSession:
    def __init__(self, folder: Path, threads: int, profiled: bool = False) -> None:
        description = json.loads((folder / DESCRIPTION).read_bytes())
        self._gears, self._outputs = description["gears"], description["outputs"]
        self._core = openvino.Core()
        # Memory-mapped weights would change, or vanish, with the file.
        self._core.set_property({"ENABLE_MMAP": False})
        self._model = self._core.read_model(folder / MODEL)
        checks = _check_indices(self._model)
        self._checked = [layer for layer, _ in checks]
        self._model.add_results([ops.result(flag) for _, flag in checks])
        self.inputs = {
            name: TensorSpec(self._model.input(name).element_type.to_dtype().name)
            for name in self._gears[0]
        }
        self._narrowed = [
            name
            for name, spec in self.inputs.items()
            if spec.dtype in ("int64", "uint64", "uint32")
        ]
        self._settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_HYPER_THREADING": True,  # else it uses fewer threads than other backends
            # Else OpenVINO would choose bf16.
            "INFERENCE_PRECISION_HINT": description["computes_in"],
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            "PERF_COUNT": profiled,
        }
        self.requests: dict[int, Any] = {}
        if len(self._gears) == 1:
            self._compile(0)

    def run(self, inputs: Arrays) -> Arrays:
        gear = gear_of(self._gears, inputs)
        request = self.requests.get(gear) or self._compile(gear)
        for name in self._narrowed:
            if inputs[name].max(initial=0) > _INT32.max or inputs[name].min(initial=0) < _INT32.min:
                raise RefusedError(
                    f"{name} holds a number that does not fit 32 bits, in which OpenVINO computes."
                )
        results, count = request.infer(inputs, share_inputs=True).to_tuple(), len(self._outputs)
        for layer, flag in zip(self._checked, results[count:], strict=True):
            if flag[0]:
                raise RefusedError(f"{layer} got an index outside its table.")
        return dict(zip(self._outputs, results[:count], strict=True))

    def _compile(self, gear: int) -> Any:
        model = self._model.clone()
        model.reshape(self._gears[gear])
        compiled = self._core.compile_model(model, "CPU", self._settings)
        wanted = self._settings["INFERENCE_PRECISION_HINT"]
        if (used := compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()) != wanted:
            raise RefusedError(f"OpenVINO would compute in {used} on this CPU, not in {wanted}.")
        self.requests[gear] = compiled.create_infer_request()
        return self.requests[gear]


def _check_indices(model: Any) -> list[tuple[str, Any]]:
    """For each layer whose indices depend on the inputs, a flag that is 1 if one is out of range.

    Unchecked, Gather returns zeros, and a scatter writes past its buffer. The errors that some
    operators raise are no help: with one thread, OpenVINO drops them.
    """
    variable, flags = set(), []
    for node in model.get_ordered_ops():
        kind, flag = node.get_type_name(), None
        varies = [source.node.get_instance_id() in variable for source in node.input_values()]
        if kind == "Parameter" or (kind != "ShapeOf" and any(varies)):
            variable.add(node.get_instance_id())
        if kind in _INDEXING and varies[1]:
            flag = _any(_bad_indices(node))
        elif kind in ("If", "Loop", "TensorIterator"):
            flag = _flag_of_bodies(node)
        if flag is not None:
            flags.append((f"{kind} {node.friendly_name}", flag))
    return flags


def _bad_indices(node: Any) -> Any:
    """Returns a mask of the out-of-range indices, and makes the node use index 0 instead."""
    kind, attributes = node.get_type_name(), node.get_attributes()
    table, indices, *others = node.input_values()
    if "ND" in kind:
        first = np.int64(attributes.get("batch_dims", 0))
        depth = ops.gather(ops.shape_of(indices), -1, 0)
        axes = ops.range(first, ops.add(depth, first), np.int64(1), "i64")
    elif kind == "GatherElements":
        axes = attributes["axis"]
    else:
        axes = ops.reshape(others[-1], np.zeros(0, np.int64), False)
    rows = ops.convert(ops.gather(ops.shape_of(table), axes, 0), indices.element_type)
    zero = ops.constant(0, indices.element_type)
    above = ops.greater_equal(ops.subtract(indices, rows), zero)
    bad = ops.logical_or(above, ops.less(ops.add(indices, rows), zero))
    if kind != "Gather":  # Gather never reads out of bounds
        node.input(1).replace_source_output(ops.select(bad, zero, indices).output(0))
    return bad


def _flag_of_bodies(node: Any) -> Any:
    is_if = node.get_type_name() == "If"
    bodies = [node.get_then_body(), node.get_else_body()] if is_if else [node.get_function()]
    found = [[flag for _, flag in _check_indices(body)] for body in bodies]
    if not any(found):
        return None
    results = [ops.result(_any(*flags)) for flags in found]
    for body, result in zip(bodies, results, strict=True):
        body.add_results([result])
    if is_if:
        return _any(node.set_output(*results))
    return _any(node.get_concatenated_slices(results[0].input_value(0), 0, 1, 1, -1, 0))


def _any(*marks: Any) -> Any:
    parts = (ops.reshape(ops.convert(one, "i32"), [-1], False) for one in marks)
    return ops.reduce_max(ops.concat([ops.constant([0], np.int32), *parts], 0), [0], True)
