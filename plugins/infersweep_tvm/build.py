"""The step that compiles a model."""

from pathlib import Path

from infersweep.machine import Cpu
from infersweep_onnx import MODEL
from infersweep_tvm.assembly import assemble
from infersweep_tvm.graph import read_graph
from infersweep_tvm.lowering import lower
from infersweep_tvm.target import processor_of, runnable_target


def compile_model(out: Path, *, model: Path, mcpu: str | None, cpu: Cpu, threads: int) -> None:
    target = runnable_target(mcpu, cpu)
    assemble(out, lower(read_graph(model / MODEL)), {}, target, processor_of(target, threads))
