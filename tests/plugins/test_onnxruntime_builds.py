"""What ONNX Runtime's int8 and fp16 steps leave in the file."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

from infersweep.base.hardware import this_cpu
from infersweep.compose.manifests import compose
from infersweep.errors import UnsupportedError
from infersweep.manifest import Quantization
from infersweep.plan.expansion import plan
from infersweep.workers.pool import Call
from infersweep_onnxruntime import quantize
from infersweep_onnxruntime.calibrate import calibrate
from infersweep_onnxruntime.fp16 import to_fp16
from infersweep_onnxruntime.recipes import quantizer_settings
from support.tiny_models import graph

RANDOM = np.random.default_rng(0)


def folder_of(model, folder):
    folder.mkdir()
    onnx.save(model, folder / "model.onnx")
    return folder


def run(folder, feed):
    return onnxruntime.InferenceSession(folder / "model.onnx").run(None, feed)[0]


def int8(name, model, feed):
    out, recipe = model.with_name(name), quantizer_settings(Quantization(name=name), this_cpu())
    out.mkdir()
    if name == "dynamic_int8":
        quantize.dynamic(out, model=model, recipe=recipe, saturates=False)
        return out
    examples, calibrated = model.with_name("examples"), model.with_name("calibrated")
    examples.mkdir(), calibrated.mkdir()
    np.savez(examples / "0.npz", **feed)
    calibrate(calibrated, model=model, calibration=examples, method=None, operators=None)
    quantize.static(out, model=calibrated, recipe=recipe, saturates=False)
    return out


def test_weights_in_branches_are_quantized_and_halved(tmp_path):
    def branch(name):
        lines = f"{name}w = Transpose({name}c) {name} = MatMul(x, {name}w)"
        text = f"() => (float[1, 64] {name}) {{ {lines} }}"
        body, weights = graph(text).graph, RANDOM.standard_normal((64, 128), np.float32)
        value = onnx.numpy_helper.from_array(weights)
        body.node.insert(0, onnx.helper.make_node("Constant", [], [f"{name}c"], value=value))
        return body

    model = graph("(float[1, 128] x, bool c) => (float[1, 64] y) { }")
    branches = {"then_branch": branch("a"), "else_branch": branch("b")}
    model.graph.node.append(onnx.helper.make_node("If", ["c"], ["y"], **branches))
    source = folder_of(model, tmp_path / "source")
    feed = {"x": RANDOM.standard_normal((1, 128), np.float32), "c": np.array(True)}
    (tmp_path / "fp16").mkdir()
    to_fp16(tmp_path / "fp16", model=source, cpu=this_cpu())
    for folder, share in ((tmp_path / "fp16", 0.55), (int8("dynamic_int8", source, feed), 0.3)):
        assert (folder / "model.onnx").stat().st_size < share * model.ByteSize()
        np.testing.assert_allclose(run(folder, feed), run(source, feed), atol=1)
    with pytest.raises(UnsupportedError, match="cannot calibrate inside the graph's If"):
        int8("static_int8", source, feed)


@pytest.mark.parametrize(("side", "in_float"), [(640, True), (1, False)])
def test_a_head_that_joins_unlike_ranges_stays_in_float(tmp_path, side, in_float):
    text = """(float[1, 3, 8, 8] x) => (float[1, 6, 64] y) {
        b = Conv(x, wb) unit = Sigmoid(b) boxes = Mul(unit, side)
        s = Conv(x, ws) scores = Sigmoid(s)
        joined = Concat<axis=1>(boxes, scores) y = Reshape(joined, flat) }"""
    model = graph(text, wb=(4, 3, 1, 1), ws=(2, 3, 1, 1), side=np.float32(side), flat=[1, 6, 64])
    source, feed = folder_of(model, tmp_path / "source"), {"x": RANDOM.random((1, 3, 8, 8), "f")}
    folder = int8("static_int8", source, feed)
    np.testing.assert_allclose(run(folder, feed)[:, 4:], run(source, feed)[:, 4:], atol=0.03)
    makers = {node.output[0]: node for node in onnx.load(folder / "model.onnx").graph.node}
    assert (makers["y"].op_type != "DequantizeLinear") == in_float
    convolutions = [node for node in makers.values() if node.op_type == "Conv"]
    assert [makers[node.input[1]].op_type for node in convolutions] == ["DequantizeLinear"] * 2


@pytest.fixture
def for_cuda(workers, cache_dir, tmp_path):
    """Builds a job's file, which needs no GPU, and gives its folder."""

    def build(source, *overrides):
        given = [f"model.source={source}", f"cache_dir={cache_dir}", "device=cuda", *overrides]
        job = plan(compose(given, tmp_path / "out"))[-1]
        return made(job.backend.plan(job.request))

    def made(step):
        if (out := tmp_path / step.digest).exists():
            return out
        out.mkdir()
        arguments = {**step.arguments, **{key: made(one) for key, one in step.inputs.items()}}
        call = Call(step.worker, step.function, {"out": out, **arguments})
        workers.call(call, tmp_path / "log", 120)
        return out

    return build


def operators(folder):
    return Counter(node.op_type for node in onnx.load(folder / "model.onnx").graph.node)


@pytest.mark.parametrize("level", ["exact", "O1", "O2"])
@pytest.mark.parametrize("kind", ["float", "float16"])
def test_an_fp16_file_gets_no_casts_inside(for_cuda, tmp_path, level, kind):
    text = f"""({kind}[1, 4, 8, 8] x) => ({kind}[1, 4, 8, 8] y) {{
        c = Conv(x, w) r = Relu(c) m = MatMul(r, v) y = Tanh(m) }}"""
    dtype = np.dtype(kind.replace("float16", "f2").replace("float", "f4"))
    model = graph(text, w=np.ones((4, 4, 1, 1), dtype), v=np.ones((8, 8), dtype))
    onnx.save(model, tmp_path / "net.onnx")
    precision = "precision=fp16" if kind == "float" else "precision=fp32"
    folder = for_cuda(tmp_path / "net.onnx", f"optimization={level}", precision)
    casts = {"Cast": 2} if kind == "float" else {}  # the input's and the output's
    assert operators(folder) == {"Conv": 1, "Relu": 1, "MatMul": 1, "Tanh": 1} | casts


def test_the_gpu_recipe_fuses_and_then_halves(for_cuda, models):
    plain = for_cuda(models / "classifier")
    folder = for_cuda(models / "classifier", "optimization=O3", "precision=fp16")
    nodes = onnx.load(folder / "model.onnx").graph.node
    fused = {node.op_type for node in nodes if node.domain}
    assert fused == {"Attention", "SkipLayerNormalization", "FastGelu"}
    feed = dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], np.ones((1, 8), int))
    np.testing.assert_allclose(run(folder, feed), run(plain, feed), atol=0.05)
