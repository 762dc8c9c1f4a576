"""The step that compiles a model."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx

from infersweep.backend import Cpu
from infersweep.errors import InfersweepError
from infersweep.steps import Facts
from infersweep_onnx import MODEL
from infersweep_tvm.codegen.assembly import assemble, compile_module
from infersweep_tvm.frontend.blame import failing_operator
from infersweep_tvm.frontend.expansions import expanded
from infersweep_tvm.frontend.graph import graph_of, read_graph
from infersweep_tvm.frontend.importer import failure_of
from infersweep_tvm.kernels.integers import IntegerWeights
from infersweep_tvm.lowering.lower import lower
from infersweep_tvm.lowering.program import Program, content_key, tunable
from infersweep_tvm.machine import Machine
from infersweep_tvm.target import instruction_sets, processor_of, require_sets, runnable_target


def compile_model(out: Path, *, machine: Machine, cpu: Cpu, **gears: Path) -> Facts:
    target = runnable_target(machine.mcpu, cpu)
    processor = processor_of(target, machine.threads)

    def compile_part(model: onnx.ModelProto) -> None:
        compile_module(out, [lower(graph_of(expanded(model)))], {}, target, processor)

    try:
        programs = read_programs(gears.values())
        assemble(out, programs, {}, target, processor)
    except (InfersweepError, MemoryError, OSError):
        raise
    except Exception as error:
        for gear in gears.values():
            if operator := failing_operator(onnx.load(gear / MODEL), compile_part):
                raise failure_of(operator, error) from None
        raise
    in_int8 = any(isinstance(one.weights, IntegerWeights) for p in programs for one in p.launches)
    require_sets(needed := instruction_sets(target, in_int8), machine.mcpu, cpu)
    found = len(tunable(programs, processor))
    return Facts(
        metrics={"kernels_found": found, "kernels_tuned": 0, "kernels_applied": 0},
        cpu_needs=(cpu.architecture, *needed),
    )


def read_programs(models: Iterable[Path]) -> list[Program]:
    """Reads one program per gear. Equal weights share one array, so gears add no memory."""
    seen: dict[object, Any] = {}

    def shared(array: Any) -> Any:
        return seen.setdefault(content_key(array), array)

    return [lower(read_graph(model / MODEL, shared)) for model in models]
