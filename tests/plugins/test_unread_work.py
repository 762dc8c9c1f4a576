import numpy as np
import onnx
import onnxruntime
from hypothesis import given
from hypothesis import strategies as st

from infersweep_onnx.unread import drop_unread_work
from support.tiny_models import graph

BLOCK = """
    q = MatMul(x, w)  qh = Reshape(q, heads)  qt = Transpose<perm=[0, 2, 1, 3]>(qh)
    k = MatMul(x, v)  kh = Reshape(k, heads)  kt = Transpose<perm=[0, 2, 3, 1]>(kh)
    s = MatMul(qt, kt)  p = Softmax(s)  kv = Transpose<perm=[0, 2, 1, 3]>(kh)
    o = MatMul(p, kv)  ot = Transpose<perm=[0, 2, 1, 3]>(o)  j = Reshape(ot, whole)
    r = Add(j, x)  n = LayerNormalization(r, g, g)  f = MatMul(n, w)  h = Relu(f)
"""


def model_with(reader, outputs="float[] y", **constants):
    text = f"(float[2, 6, 8] x) => ({outputs}) {{ {BLOCK} {reader} }}"
    return graph(text, w=(8, 8), v=(8, 8), g=(8,), heads=[2, 6, 2, 4], whole=[2, 6, 8], **constants)


def run(model):
    x = np.random.default_rng(0).standard_normal((2, 6, 8), np.float32)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})


def rewrite(model):
    """Checks that the outputs are the same, and gives the shapes of the values inside."""
    before = run(model)
    drop_unread_work(model)
    for ours, theirs in zip(run(model), before, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4, strict=True)
    values = onnx.shape_inference.infer_shapes(model).graph.value_info
    return {v.name: [d.dim_value for d in v.type.tensor_type.shape.dim] for v in values}


def test_a_head_that_reads_one_row_computes_one_query():
    shapes = rewrite(model_with("y = Gather<axis=1>(h, row)", row=np.int64(-1)))
    assert (shapes["q"], shapes["f"], shapes["k"]) == ([2, 1, 8], [2, 1, 8], [2, 6, 8])


def test_a_value_that_another_output_reads_stays_whole():
    model = model_with("y = Gather<axis=1>(h, row) z = Neg(n)", "float[] y, float[] z", row=[0])
    shapes = rewrite(model)
    assert (shapes["f"], shapes["n"]) == ([2, 1, 8], [2, 6, 8])


@given(st.integers(-3, 2), st.integers(-9, 9), st.integers(-9, 9), st.sampled_from([1, 2]))
def test_any_slice_keeps_its_values(axis, start, stop, step):
    bounds = {"a": [start], "b": [stop], "axis": [axis], "step": [step]}
    rewrite(model_with("y = Slice(h, a, b, axis, step)", **bounds))
