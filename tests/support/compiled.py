"""Graphs as the TVM plugin lowers and compiles them."""

import onnx

from infersweep.base.hardware import this_cpu
from infersweep.onnx_file import graph_inputs
from infersweep_onnx.rewrites import make_static
from infersweep_tvm.build import compile_model
from infersweep_tvm.frontend.graph import read_graph
from infersweep_tvm.lowering.lower import lower
from infersweep_tvm.machine import Machine
from infersweep_tvm.session import TvmSession


def lowered(model, folder):
    (folder / "static").mkdir()
    onnx.save(model, folder / "model.onnx")
    shapes = {name: spec.dims for name, spec in graph_inputs(model.graph).items()}
    make_static(folder / "static", model=folder, shapes=shapes)
    return lower(read_graph(folder / "static/model.onnx"))


def built(model, folder, feed, threads=1):
    (folder / "static").mkdir(parents=True)
    onnx.save(model, folder / "model.onnx")
    make_static(folder / "static", model=folder, shapes={n: a.shape for n, a in feed.items()})
    machine = Machine(cpu="any", mcpu=None, threads=threads)
    compile_model(folder, machine=machine, cpu=this_cpu(), gear0=folder / "static")
    return TvmSession(folder, threads)
