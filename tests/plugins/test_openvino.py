"""OpenVINO refuses what it would get wrong: 64-bit values, and indices outside a table."""

import shutil

import numpy as np
import onnx
import pytest

from infersweep.base.hardware import this_cpu
from infersweep.errors import UnsupportedError
from infersweep.serving.tensors import RefusedError
from infersweep_openvino.build import convert, specialise
from infersweep_openvino.session import OpenVinoSession
from support.graphs import INDEXED, indexing, refuses_only_bad_indices
from support.tiny_models import graph

CONSTANTS = {"huge": [2**40], "end": [2**63 - 1], "start": [1], "precise": np.float64([0.1])}


def built(model, folder, *shapes):
    for part in ("converted", "job"):
        (folder / part).mkdir()
    onnx.save(model, folder / "model.onnx")
    convert(folder / "converted", model=folder, to_fp16=False)
    settings = {"gears": [{"x": shape} for shape in shapes], "precision": "fp32", "cpu": this_cpu()}
    specialise(folder / "job", model=folder / "converted", **settings)
    return OpenVinoSession(folder / "job", 1)


@pytest.mark.parametrize(
    ("kind", "number"), [("int64", 2**31), ("int64", -(2**31) - 1), ("uint64", 2**31)]
)
def test_an_input_past_32_bits_is_refused(tmp_path, kind, number):
    session = built(graph(f"({kind}[1] x) => ({kind}[1] y) {{ y = Max(x, x) }}"), tmp_path, (1,))
    assert session.run({"x": np.array([2**20], kind)})["y"] == 2**20
    with pytest.raises(RefusedError, match="x holds a number that does not fit 32 bits"):
        session.run({"x": np.array([number], kind)})


@pytest.mark.parametrize(
    ("kind", "lines", "reason"),
    [
        ("double", "r = Add(x, precise)", "float64 as float32, and the graph's Add"),
        ("float", "d = Cast<to=11>(x) r = Exp(d)", "the graph's Exp works on float64"),
        ("double", "r = Cast<to=7>(x)", "the graph's Cast works on float64"),
        ("int64", "h = Identity(huge) r = Mod(x, h)", "Mod has a constant past 32 bits"),
        ("int64", "h = Constant<value_int=4294967296>() r = Add(x, h)", "past 32 bits"),
        ("double", "r = Transpose(x)", ""),
        ("int64", "s = Slice(x, start, end) r = Min(s, end)", ""),
        (
            "float",
            "s = Shape(x) d = Cast<to=11>(s) m = Mul(d, precise) f = Cast<to=1>(m) r = Mul(x, f)",
            "",
        ),
    ],
)
def test_a_graph_is_unsupported_if_it_needs_64_bits(tmp_path, kind, lines, reason):
    model = graph(f"({kind}[N] x) => (float[M] y) {{ {lines} y = Cast<to=1>(r) }}", **CONSTANTS)
    if reason:
        with pytest.raises(UnsupportedError, match=reason):
            built(model, tmp_path, (3,))
    else:
        built(model, tmp_path, (3,))


IN_A_BRANCH = """m = ReduceMin<keepdims=0>(x) c = Less(m, k) y = If(c) <
    then_branch = a () => (float[1, 2, 5] a) { a = Gather(table, i) },
    else_branch = b () => (float[1, 2, 5] b) { b = Gather(table, x) }>"""
IN_A_LOOP = """go = Cast<to=9>(k) y = Loop(k, go) <
    body = step (int64 n, bool c) => (bool again, float[1, 2, 5] a) {
        again = Identity(c) a = Gather(table, i) }>"""


@pytest.mark.parametrize(
    "lines", [*INDEXED.values(), IN_A_BRANCH, IN_A_LOOP], ids=[*INDEXED, "If", "Loop"]
)
def test_a_computed_index_outside_its_table_is_refused(tmp_path, lines):
    model = indexing(lines)
    refuses_only_bad_indices(built(model, tmp_path, (1, 2)), model)


def test_a_loaded_model_outlives_its_files(tmp_path):
    weights = np.ones((64, 64), np.float32)
    model = graph("(float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }", w=weights)
    session = built(model, tmp_path, (1, 64), (2, 64))
    with (tmp_path / "job/model.bin").open("r+b") as file:
        file.write(bytes(weights.nbytes))
    shutil.rmtree(tmp_path / "job")
    assert (session.run({"x": weights[:2]})["y"] == 64).all()
