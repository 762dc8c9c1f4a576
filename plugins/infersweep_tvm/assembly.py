"""Compiles a program with chosen schedules into an artifact, through Relax."""

import hashlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from infersweep.shapes import Shape
from infersweep_tvm.generic import scheduled
from infersweep_tvm.graph import with_arguments
from infersweep_tvm.kernels.base import OWN_KERNEL, Schedule
from infersweep_tvm.library import relax, tirx, tvm
from infersweep_tvm.program import Launch, Program, Tensor
from infersweep_tvm.session import ALIGNMENT, DESCRIPTION, LIBRARY, WEIGHTS
from infersweep_tvm.target import Processor, instruction_sets

PIPELINE = "infersweep"
_LARGEST_EMBEDDED = 64  # elements; some of TVM's operators must see their small constants


def assemble(
    out: Path,
    program: Program,
    schedules: Mapping[str, Schedule],
    target: Any,
    processor: Processor,
) -> None:
    """A workload that `schedules` does not name gets its default."""
    executable, weights = compile_module(out, program, schedules, target, processor)
    executable.export_library(str(out / LIBRARY))
    description = {
        "inputs": {name: [tensor.shape, tensor.dtype] for name, tensor in program.inputs.items()},
        "outputs": list(program.outputs),
        "index_limits": program.index_limits,
        "weights": weights,
        "instruction_sets": instruction_sets(target),
    }
    (out / DESCRIPTION).write_text(json.dumps(description))


def compile_module(
    out: Path,
    program: Program,
    schedules: Mapping[str, Schedule],
    target: Any,
    processor: Processor,
) -> tuple[Any, list[tuple[int, Shape, str]]]:
    """Writes the weights. Gives the code, not yet linked, and where each weight lies."""
    with (out / WEIGHTS).open("wb") as file:
        weights = _WeightsFile(file)
        module = _relax_module(program, schedules, processor, weights)
    stock_passes = [
        *relax.backend.cpu_generic.library_dispatch_passes(target),
        relax.transform.LegalizeOps(),
        relax.transform.AnnotateTIROpPattern(),
        relax.transform.FuseOps(),
        relax.transform.FuseTIR(),
        relax.transform.RewriteDataflowReshape(),
        relax.transform.DeadCodeElimination(),
    ]
    with target:
        module = tvm.transform.Sequential(stock_passes)(module)
    for name, function in module.functions_items():
        if isinstance(function, tirx.PrimFunc) and not _is_own(function):
            module[name] = scheduled(function, processor)
    # Relax plans the buffers here, so that tensors which are never live together share one.
    return relax.build(module, target, tir_pipeline=PIPELINE), weights.entries


class _WeightsFile:
    """Weights stay out of the library, which links in no time for it. Equal ones are kept once."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.entries: list[tuple[int, Shape, str]] = []
        self._numbers: dict[tuple[bytes, Shape, str], int] = {}

    def add(self, array: NDArray[Any]) -> int:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        key = hashlib.sha256(data).digest(), array.shape, array.dtype.name
        if key not in self._numbers:
            self._numbers[key] = len(self.entries)
            self.entries.append((self.file.tell(), array.shape, array.dtype.name))
            self.file.write(data)
            self.file.write(bytes(-data.nbytes % ALIGNMENT))
        return self._numbers[key]


def _relax_module(
    program: Program, schedules: Mapping[str, Schedule], processor: Processor, weights: _WeightsFile
) -> Any:
    builder = relax.BlockBuilder()
    values = {
        tensor: relax.Var(f"input{number}", relax.TensorType(tensor.shape, tensor.dtype))
        for number, tensor in enumerate(program.inputs.values())
    }
    inputs, parameters, kernels = list(values.values()), dict[int, Any](), dict[str, Any]()

    def stored(array: NDArray[Any]) -> Any:
        number = weights.add(array)
        kind = relax.TensorType(array.shape, array.dtype.name)
        return parameters.setdefault(number, relax.Var(f"weights{number}", kind))

    def value(tensor: Tensor, shape: Shape) -> Any:
        if tensor.constant is not None:
            array = tensor.constant.reshape(shape)
            return (
                stored(array)
                if array.size > _LARGEST_EMBEDDED
                else relax.const(array, tensor.dtype)
            )
        same = tensor.shape == shape
        return values[tensor] if same else builder.emit(relax.op.reshape(values[tensor], shape))

    def launch(step: Launch) -> Any:
        workload, kernel = step.workload, step.workload.kernel
        schedule = schedules.get(workload.name) or kernel.default(processor)
        arguments = [value(tensor, (math.prod(tensor.shape),)) for tensor in step.inputs]
        if (packed := step.packed(schedule, processor)) is not None:
            arguments.append(stored(packed))
        arguments += [value(tensor, (math.prod(tensor.shape),)) for tensor in step.operands]
        if workload.name not in kernels:
            function = workload.function(schedule, processor, packed)
            kernels[workload.name] = builder.add_func(function, workload.name)
        result = relax.TensorType(step.output.shape, "float32")
        return relax.call_tir(kernels[workload.name], arguments, result)

    with builder.function("main"):
        with builder.dataflow():
            for step in program.steps:
                if isinstance(step, Launch):
                    expr = launch(step)
                else:
                    arguments = iter(
                        [value(view.tensor, view.layout.shape) for view in step.inputs]
                    )
                    expr = with_arguments(step.expr, arguments.__next__)
                values[step.output] = builder.emit(expr)
            outputs = [value(view.tensor, view.layout.shape) for view in program.outputs.values()]
            result = builder.emit_output(relax.Tuple(outputs))
        builder.emit_func_output(result, params=[*inputs, *parameters.values()])
    return builder.get()


def _is_own(function: Any) -> bool:
    return OWN_KERNEL in function.attrs


def _tir_pipeline() -> tuple[Any, Any, Any]:
    """Our kernels are written already lowered. TVM's thirty passes would only slow their build."""
    stock, for_host, for_device = tirx.get_tir_pipeline("s_tir")
    unwrap = tirx.transform.prim_func_pass(
        lambda function, *_: function.with_body(function.body.block.body), opt_level=0
    )
    short = tvm.transform.Sequential([unwrap, tirx.transform.MakePackedAPI()])

    def lower(module: Any, _: Any) -> Any:
        lowered = tvm.IRModule(attrs=module.attrs)
        for own, passes in ((True, short), (False, stock)):
            part = {name: f for name, f in module.functions_items() if _is_own(f) == own}
            lowered.update(passes(tvm.IRModule(part)))
        return lowered

    return tvm.transform.module_pass(lower, opt_level=0), for_host, for_device


tirx.register_tir_pipeline(PIPELINE, _tir_pipeline)
