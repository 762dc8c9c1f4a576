"""Compiles a program with chosen schedules into an artifact, through Relax."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from infersweep.serving.tensors import Shape
from infersweep_tvm.codegen.generic import scheduled
from infersweep_tvm.codegen.weights import WeightsFile
from infersweep_tvm.frontend.graph import with_arguments
from infersweep_tvm.kernels.base import Schedule
from infersweep_tvm.kernels.workload import OWN_KERNEL
from infersweep_tvm.library import relax, tirx, tvm
from infersweep_tvm.lowering.program import Launch, Program, Tensor, View, shared_packing
from infersweep_tvm.session import DESCRIPTION, LIBRARY, WEIGHTS
from infersweep_tvm.target import Processor

PIPELINE = "infersweep"
_LARGEST_EMBEDDED = 64  # elements; some TVM operators need their small constants inline


def assemble(
    out: Path,
    programs: Sequence[Program],
    schedules: Mapping[str, Schedule],
    target: Any,
    processor: Processor,
) -> None:
    """Builds a function per gear. A workload missing from `schedules` gets its default."""
    compile_module(out, programs, schedules, target, processor).export_library(str(out / LIBRARY))


def compile_module(
    out: Path,
    programs: Sequence[Program],
    schedules: Mapping[str, Schedule],
    target: Any,
    processor: Processor,
) -> Any:
    """Writes the weights and the description. Returns the compiled module, not yet linked."""
    with (out / WEIGHTS).open("wb") as file:
        writer = _ModuleWriter(
            shared_packing(programs, schedules, processor), processor, WeightsFile(file)
        )
        gears = [writer.add_gear(f"gear{n}", program) for n, program in enumerate(programs)]
    first, workloads = programs[0], (one.workload for p in programs for one in p.launches)
    description = {
        "inputs": {name: tensor.dtype for name, tensor in first.inputs.items()},
        "outputs": list(first.outputs),
        "gears": gears,
        "weights": writer.weights.entries,
        "kernels": {workload.name: workload.sizes for workload in workloads},
    }
    (out / DESCRIPTION).write_text(json.dumps(description))
    module = writer.builder.get()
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
        if isinstance(function, tirx.PrimFunc) and not _is_custom_kernel(function):
            module[name] = scheduled(function, processor)
    # Relax plans the buffers here, so that tensors which are never live together share one.
    return relax.build(module, target, tir_pipeline=PIPELINE)


class _ModuleWriter:
    def __init__(
        self, schedules: Mapping[str, Schedule], processor: Processor, weights: WeightsFile
    ) -> None:
        self.schedules, self.processor, self.weights = schedules, processor, weights
        self.builder = relax.BlockBuilder()
        self._kernels: dict[str, Any] = {}
        self._values: dict[Tensor, Any] = {}
        self._parameters: dict[int, Any] = {}

    def add_gear(self, name: str, program: Program) -> dict[str, Any]:
        """Adds a gear's function. Returns its input shapes, weight indices and check messages."""
        builder, self._parameters = self.builder, {}
        self._values = {
            tensor: relax.Var(f"input{number}", relax.TensorType(tensor.shape, tensor.dtype))
            for number, tensor in enumerate(program.inputs.values())
        }
        inputs = list(self._values.values())

        def adopt(function: Any) -> Any:
            return builder.add_func(program.functions[function.name_hint], function.name_hint)

        with builder.function(name):
            with builder.dataflow():
                for step in program.steps:
                    if isinstance(step, Launch):
                        self._launch(step)
                        continue
                    expr = with_arguments(step.expr, iter(self._dense(step.inputs)).__next__, adopt)
                    self._values[step.output] = builder.emit(expr)
                views = [*program.outputs.values(), *(flag for _, flag in program.checks)]
                result = builder.emit_output(relax.Tuple(self._dense(views)))
            builder.emit_func_output(result, params=[*inputs, *self._parameters.values()])
        shapes = {name: tensor.shape for name, tensor in program.inputs.items()}
        checks = [message for message, _ in program.checks]
        return {"shapes": shapes, "weights": list(self._parameters), "checks": checks}

    def _launch(self, step: Launch) -> None:
        workload, schedule = step.workload, self.schedules[step.workload.name]
        packed, tensors = step.packed(schedule, self.processor), iter(step.inputs + step.operands)
        constants: dict[str, Any] = step.constants | {"weights": packed}
        arguments, results = [], []
        for role, size, dtype in workload.arguments(packed):
            if role == "output":
                results.append(relax.TensorType((size,), dtype))
            elif role in constants:
                arguments.append(self._stored(constants[role]))
            else:
                tensor = next(tensors)
                arguments.append(
                    self._values[tensor] if dtype == "uint8" else self._value(tensor, (size,))
                )
        if workload.name not in self._kernels:
            function = workload.function(schedule, self.processor, packed)
            self._kernels[workload.name] = self.builder.add_func(function, workload.name)
        kind = results if results[1:] else results[0]
        value = self.builder.emit(relax.call_tir(self._kernels[workload.name], arguments, kind))
        for number, tensor in enumerate(step.outputs):
            self._values[tensor] = self.builder.emit(value[number]) if results[1:] else value

    def _dense(self, views: Iterable[View]) -> list[Any]:
        return [self._value(view.tensor, view.layout.shape) for view in views]

    def _value(self, tensor: Tensor, shape: Shape) -> Any:
        if tensor.constant is None:
            value = self._values[tensor]
            return (
                value
                if tensor.shape == shape
                else self.builder.emit(relax.op.reshape(value, shape))
            )
        array = tensor.constant.reshape(shape)
        if array.size > _LARGEST_EMBEDDED:
            return self._stored(array)
        return relax.const(array, tensor.dtype)

    def _stored(self, array: NDArray[Any]) -> Any:
        number, kind = self.weights.add(array), relax.TensorType(array.shape, array.dtype.name)
        return self._parameters.setdefault(number, relax.Var(f"weights{number}", kind))


def _is_custom_kernel(function: Any) -> bool:
    return OWN_KERNEL in function.attrs


def _tir_pipeline() -> tuple[Any, Any, Any]:
    """Custom kernels are already lowered, so they skip TVM's thirty passes and build faster."""
    stock, for_host, for_device = tirx.get_tir_pipeline("s_tir")
    unwrap = tirx.transform.prim_func_pass(
        lambda function, *_: function.with_body(function.body.block.body), opt_level=0
    )
    short = tvm.transform.Sequential([unwrap, tirx.transform.MakePackedAPI()])

    def lower(module: Any, _: Any) -> Any:
        lowered = tvm.IRModule(attrs=module.attrs)
        for is_custom, passes in ((True, short), (False, stock)):
            part = {
                name: f for name, f in module.functions_items() if _is_custom_kernel(f) == is_custom
            }
            lowered.update(passes(tvm.IRModule(part)))
        return lowered

    return tvm.transform.module_pass(lower, opt_level=0), for_host, for_device


tirx.register_tir_pipeline(PIPELINE, _tir_pipeline)
