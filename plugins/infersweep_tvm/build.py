"""The step that compiles a model."""

from pathlib import Path

from infersweep.machine import Cpu
from infersweep.steps import Facts
from infersweep_onnx import MODEL
from infersweep_tvm.assembly import assemble
from infersweep_tvm.graph import read_graph
from infersweep_tvm.lowering import lower
from infersweep_tvm.target import processor_of, runnable_target
from infersweep_tvm.tuning.records import Machine


def compile_model(out: Path, *, model: Path, machine: Machine, cpu: Cpu) -> Facts:
    target = runnable_target(machine.mcpu, cpu)
    program, processor = lower(read_graph(model / MODEL)), processor_of(target, machine.threads)
    assemble(out, program, {}, target, processor)
    found = len(program.tunable(processor))
    return Facts(metrics={"kernels_found": found, "kernels_tuned": 0, "kernels_applied": 0})
