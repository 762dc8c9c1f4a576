"""TVM at the edges of its operators: last bits, extreme values, bad indices, and what it lacks."""

import ast
import re
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

from infersweep.errors import UnsupportedError
from infersweep_tvm.library import relax
from support.compiled import built, lowered
from support.graphs import INDEXED, indexing, model_of, refuses_only_bad_indices
from support.tiny_models import graph

NAN, INF = np.nan, np.inf


def agrees(model, folder, rtol=0, atol=0, **feed):
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    actual = built(model, folder, feed).run(feed)
    for (name, ours), theirs in zip(actual.items(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol, atol, err_msg=name, strict=True)


def test_what_a_step_function_reads_is_rounded_as_onnx_says(tmp_path):
    model = model_of(
        "float[400] x, float[400, 41] rows",
        "q = Div(x, k) a = Floor(q)",
        "r = Reshape(q, square) s = Add(r, half) i = Cast<to=6>(q) b = Cast<to=1>(i) c = Round(s)",
        "m = ReduceMean(rows, one) d = Floor(m)",
        "t = Transpose(rows) n = ReduceMean(t, zero) e = Floor(n)",
        "p = Mul(x, tenth) o = Sub(p, x) u = Add(o, x) v = Sub(u, p) f = Sign(v)",
        "w = Cast<to=11>(x) z = Div(w, k64) l = Floor(z) g = Cast<to=1>(l)",
        outputs="a b c d e f g",
        k=np.float32(41),
        k64=np.float64(49),
        half=np.float32(0.5),
        tenth=np.float32(0.1),
        square=[20, 20],
        one=[1],
        zero=[0],
    )
    counts = np.arange(400, dtype=np.float32)
    agrees(model, tmp_path, x=counts * 41, rows=counts[:, None].repeat(41, 1))


def test_other_divisions_stay_multiplications(tmp_path):
    lines = "q = Div(x, k)", "e = Erf(q)", "y = Floor(e)"
    program = lowered(model_of("float[8] x", *lines, k=np.float32(41)), tmp_path)
    assert [name for name, _ in program.launches[0].workload.epilogue.terms] == ["multiply", "erf"]


def test_exp_and_softmax_keep_their_whole_range(tmp_path):
    model = model_of(
        "float[9] x, float[5] z", "a = Exp(x) s = Softmax(z) b = Log(s)", outputs="a b"
    )
    x = np.float32([88.5, 88.72, 89, 1, -85, -95, -200, -INF, NAN])
    agrees(model, tmp_path, rtol=1e-5, atol=3e-45, x=x, z=np.float32([0, -1, -85, -92, -INF]))


@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_nan_comes_through(tmp_path, kind, dtype):
    calls = ["Clip(x, low, high)", "Relu(x)", "Max(x, z)", "Min(x, z)", "Max(low, x)", "Sign(x)"]
    outputs = ", ".join(f"{kind}[] y{n}" for n in range(len(calls)))
    lines = " ".join(f"y{n} = {call}" for n, call in enumerate(calls))
    text = f"({kind}[18] x, {kind}[18] z) => ({outputs}) {{ {lines} }}"
    x = np.array([NAN, 7, -1] * 6, dtype)
    agrees(graph(text, low=dtype(0), high=dtype(6)), tmp_path, x=x, z=np.roll(x, 1))


def test_pooling_treats_nan_as_onnx_runtime_does(tmp_path):
    window = "<kernel_shape=[2, 2]>(x)"
    lines = f"a = MaxPool{window} b = AveragePool{window}"
    x = np.where(np.eye(5, 4), NAN, [1, 2, 3, 4]).astype(np.float32)
    x[4] = NAN
    agrees(model_of("float[1, 5, 2, 2] x", lines, outputs="a b"), tmp_path, x=x.reshape(1, 5, 2, 2))


def test_is_inf_for_one_sign(tmp_path):
    text = """(float[4] x) => (bool[] a, bool[] b, bool[] c) {
        a = IsInf<detect_negative=0>(x) b = IsInf<detect_positive=0>(x) c = IsInf(x) }"""
    agrees(graph(text), tmp_path, x=np.float32([INF, -INF, NAN, 1]))


def test_layer_normalization_over_several_axes(tmp_path):
    model = model_of(
        "float[2, 3, 5] x",
        "a, mean, inverse = LayerNormalization<axis=1>(x, g, g)",
        "b = LayerNormalization<axis=-2>(x, row)",
        outputs="a mean inverse b",
        g=(3, 5),
        row=(5,),
    )
    x = np.random.default_rng(0).standard_normal((2, 3, 5), np.float32)
    agrees(model, tmp_path, atol=1e-5, x=x)


def test_an_axis_of_size_zero(tmp_path):
    lines = "p = MatMul(past, w) y = Concat<axis=1>(p, x)"
    model = model_of("float[1, 4, 8] x, float[1, N, 8] past", lines, outputs="y p", w=(8, 8))
    agrees(model, tmp_path, x=np.ones((1, 4, 8), np.float32), past=np.ones((1, 0, 8), np.float32))


def test_old_opsets_are_upgraded(tmp_path):
    model = model_of(
        "float[1, 2, 3, 4] x",
        "a = Slice<starts=[0], ends=[2], axes=[3]>(x)",
        "b = Softmax<axis=1>(x)",
        'c = Upsample<mode="nearest">(x, scales) d = Upsample<mode="linear">(x, scales)',
        outputs="a b c d",
        opset=9,
        scales=np.float32([1, 1, 3, 2]),
    )
    agrees(model, tmp_path, atol=1e-5, x=np.arange(24, dtype=np.float32).reshape(1, 2, 3, 4))


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ("n = NonMaxSuppression(x, s) y = Cast<to=1>(n)", "NonMaxSuppression depend on"),
        ("i = Cast<to=7>(s) d = ReduceMax<keepdims=0>(i) y = OneHot(i, d, two)", "graph's OneHot"),
        *(
            (
                f"""m = ReduceMax<keepdims=0>(x) c = Cast<to=9>(m) y = If(c) <
                then_branch = a () => (float[] a) {{ a = Neg(x) }},
                else_branch = b () => (float[] b) {{ b = MatMul(x, {weights}) }}>""",
                "branches of the graph's If depend on the data",
            )
            for weights in ("fitting", "other")
        ),
    ],
)
def test_what_it_cannot_run_is_unsupported_by_name(tmp_path, lines, reason):
    weights = {"fitting": (4, 4), "other": (5, 4), "two": (2,)}
    model = model_of("float[A, B, C] x, float[1, 1, 2] s", lines, **weights)
    with pytest.raises(UnsupportedError, match=reason):
        built(model, tmp_path, {"x": np.ones((1, 2, 4)), "s": np.ones((1, 1, 2))})


def test_a_failure_in_a_later_pass_names_the_operator_too(tmp_path, monkeypatch, capsys):
    # Without its legalizer, TVM fails in code generation on the operators that we leave to it.
    monkeypatch.setattr(relax.transform, "LegalizeOps", relax.transform.Normalize)
    model = model_of("float[4] x", "a = Relu(x) b = Sin(a) y = Add(a, b)")
    with pytest.raises(UnsupportedError, match="cannot compile the graph's Sin"):
        built(model, tmp_path, {"x": np.ones(4)})
    assert "Traceback" in capsys.readouterr().err


@pytest.mark.parametrize("operator", INDEXED)
def test_a_computed_index_outside_its_table_is_refused(tmp_path, operator):
    model = indexing(INDEXED[operator])
    refuses_only_bad_indices(built(model, tmp_path, {"x": np.ones((1, 2))}), model)


@pytest.mark.parametrize(
    ("layer", "gates", "more"),
    [("LSTM", 4, ""), ("GRU", 3, ""), ("GRU", 3, ", linear_before_reset=1"), ("RNN", 1, "")],
)
@pytest.mark.parametrize("lengths", ["", "n"])
def test_recurrent_layers(tmp_path, layer, gates, more, lengths):
    settings = f'hidden_size=6, direction="bidirectional"{more}'
    line = f"y, last = {layer}<{settings}>(x, w, r, b, {lengths or chr(34) * 2}, first)"
    sizes = {
        "w": (2, 6 * gates, 5),
        "r": (2, 6 * gates, 6),
        "b": (2, 12 * gates),
        "first": (2, 2, 6),
    }
    model = model_of("float[3, 2, 5] x, int32[2] n", line, outputs="y last", **sizes)
    x = np.random.default_rng(0).standard_normal((3, 2, 5), "f")
    agrees(model, tmp_path, atol=2e-5, x=x, n=np.int32([3, 2]))


@pytest.mark.real
def test_onnxs_own_operator_tests_are_right_or_unsupported_by_name():
    printed = subprocess.check_output([sys.executable, "-m", "support.onnx_cases"], text=True)
    counts = ast.literal_eval(printed.splitlines()[-1])
    assert counts.keys() <= {"right", "unsupported"}, re.findall(".* (?:wrong|raises) .*", printed)
    assert counts["right"] >= 0.9 * sum(counts.values())
