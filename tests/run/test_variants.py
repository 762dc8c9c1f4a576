"""Gears, half precision, static int8, profiles and the pipeline scope, on tiny models."""

import csv
import json

import numpy as np
import onnx
import pytest

import infersweep
from infersweep.base.hardware import this_cpu
from infersweep.errors import InputError
from infersweep.serving.tensors import RefusedError
from infersweep_onnxruntime import quantize
from infersweep_onnxruntime.outliers import tame_outliers
from infersweep_onnxruntime.recipes import QuantizerSettings
from infersweep_onnxruntime.session import OnnxRuntimeSession
from support.tasks import sentences
from support.tiny_models import graph

CONVOLUTIONS = """(float[N, 3, H, W] x) => (float[N, 64] y) {
    a = Conv<pads=[1, 1, 1, 1]>(x, w0) \n b = Relu(a) \n c = Conv(b, w1) \n d = Relu(c)
    e = GlobalAveragePool(d) \n y = Flatten(e) }"""


@pytest.fixture
def convolutions(tmp_path):
    onnx.save(graph(CONVOLUTIONS, w0=(96, 3, 3, 3), w1=(64, 96, 3, 3)), tmp_path / "m.onnx")
    for folder, seed in (("scored", 0), ("held_out", 1)):
        (tmp_path / folder).mkdir()
        for number, x in enumerate(np.random.default_rng(seed).standard_normal((6, 1, 3, 12, 12))):
            np.savez(tmp_path / folder / f"{number}.npz", x=x)
    return f"model.source={tmp_path}/m.onnx"


@pytest.fixture
def texts(models, tmp_path):
    rows = sentences(30)
    (tmp_path / "scored.tsv").write_text("\n".join(["text", *rows[:12]]))
    (tmp_path / "held_out.tsv").write_text(
        "\n".join(["text\tstars", *(f"{r}\t1" for r in rows[9:])])
    )
    return f"model.source={models}/classifier", f"dataset.path={tmp_path}/scored.tsv"


def all_ok(results):
    assert {job: result.reason for job, result in results.items() if result.status != "ok"} == {}
    return results


@pytest.mark.real
def test_gears_share_one_artifact_and_refuse_other_sizes(sweep, convolutions, tmp_path):
    overrides = "backend=tvm,openvino", "input_shape=1x3x12x12", "dynamic_dims=[1,2,5]"
    assert len(all_ok(sweep(convolutions, *overrides, "profile=true"))) == 9
    for backend, file in (("tvm", "weights.bin"), ("openvino", "model.bin")):
        files = [tmp_path / f"out/{backend}-{n}x3x12x12/convert/{file}" for n in (1, 2, 5)]
        assert len({path.stat().st_ino for path in files}) == 1
        predict = infersweep.load(files[0].parent.parent)
        assert predict({"x": np.ones((5, 3, 12, 12))})["y"].shape == (5, 64)
        with pytest.raises(RefusedError, match="serves 1x3x12x12, 2x3x12x12, 5x3x12x12, not 3x"):
            predict({"x": np.ones((3, 3, 12, 12))})
    about = json.loads((tmp_path / "out/tvm-1x3x12x12/convert/model.json").read_bytes())
    assert len(about["weights"]) == 2
    for backend in ("onnxruntime", "tvm", "openvino"):
        with (tmp_path / f"out/{backend}-5x3x12x12/profiling/kinds.csv").open() as file:
            kinds = list(csv.DictReader(file))
        assert "conv" in kinds[0]["kind"].lower()
        assert sum(float(kind["share"]) for kind in kinds) == pytest.approx(1, abs=1e-3)


@pytest.mark.real
def test_static_int8_of_convolutions_keeps_the_outputs(sweep, convolutions, tmp_path):
    data = f"dataset.path={tmp_path}/scored", f"calibration.path={tmp_path}/held_out"
    results = sweep(
        convolutions,
        *data,
        "backend=onnxruntime,openvino",
        "quantization=static_int8",
        "quantization.method=minmax,percentile,entropy",
    )
    assert results.pop("openvino-static_int8-method_entropy").status == "unsupported"
    size = results.pop("onnxruntime").metrics["model_size_mb"]
    for result in all_ok(results).values():
        assert result.cohort.input_shape == "1x3x12x12"  # from the first example
        assert 0.95 < result.metrics["agreement"] < 1
        assert result.metrics["model_size_mb"] < size / 2


@pytest.mark.real
def test_static_int8_of_a_transformer_touches_only_its_weights_products(sweep, texts, tmp_path):
    overrides = "quantization=static_int8", "backend=onnxruntime,openvino", "input_shape=2x24"
    results = all_ok(sweep(*texts, *overrides, f"calibration.path={tmp_path}/held_out.tsv"))
    for backend in ("onnxruntime", "openvino"):
        metrics = results[f"{backend}-static_int8"].metrics
        assert (metrics["calibration_examples"], metrics["calibration_left_out"]) == (18, 3)
        assert metrics["output_cosine"] > 0.9
    nodes = onnx.load(tmp_path / "out/onnxruntime-static_int8/convert/model.onnx").graph.node
    whole = {node.output[0] for node in nodes if node.op_type == "QuantizeLinear"}
    rounded = {node.output[0] for node in nodes if whole & {*node.input}}
    assert {"MatMul"} <= {n.op_type for n in nodes if rounded & {*n.input}} <= {"MatMul", "Gemm"}
    with pytest.raises(InputError, match="Every calibration example is also scored"):
        sweep(*texts, *overrides, f"calibration.path={tmp_path}/scored.tsv")


def test_taming_a_norms_outliers_is_exact_and_spares_int8(tmp_path, tmp_path_factory):
    text = (
        "(float[8, 64] x) => (float[8, 64] y) { n = LayerNormalization(x, g) \n y = MatMul(n, w) }"
    )
    random, gains = np.random.default_rng(0), np.float32([40, *[1] * 63])
    model = graph(text, g=gains, w=random.standard_normal((64, 64), np.float32) / gains[:, None])
    onnx.save(model, tmp_path / "model.onnx")
    feed, errors = {"x": random.standard_normal((8, 64), np.float32)}, []
    exact = OnnxRuntimeSession(tmp_path, 1).run(feed)["y"]
    for refined in (False, True):
        out = tmp_path_factory.mktemp("int8")
        recipe = QuantizerSettings(refined=refined, reduce_range=True)
        quantize.dynamic(out, model=tmp_path, recipe=recipe, saturates=False)
        errors.append(np.abs(OnnxRuntimeSession(out, 1).run(feed)["y"] - exact).mean())
    assert errors[1] < errors[0] / 3
    tame_outliers(model.graph, keep_float=())
    onnx.save(model, tmp_path / "model.onnx")
    np.testing.assert_allclose(OnnxRuntimeSession(tmp_path, 1).run(feed)["y"], exact, atol=1e-4)


@pytest.mark.real
def test_half_precision_keeps_fp32_at_the_edges(sweep, texts, tmp_path):
    backends = "backend=pytorch,onnxruntime,openvino"
    results = sweep(*texts, backends, "precision=fp32,fp16,bf16", "input_shape=1x24")
    assert results.pop("onnxruntime-bf16").status == "unsupported"
    if not this_cpu().computes_in("bf16"):
        assert results.pop("openvino-bf16").status == "unsupported"
    for job, result in all_ok(results).items():
        is_half = result.variant.precision != "fp32"
        assert result.lossy == is_half == (result.metrics["output_max_abs_diff"] > 2e-5)
        if job.endswith("fp16"):
            full = results[result.variant.backend].metrics["model_size_mb"]
            assert result.metrics["model_size_mb"] < full - 0.02
            assert this_cpu().computes_in("fp16") or "still computes in fp32" in result.notes[0]
    feed = dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], np.ones((1, 4)))
    assert infersweep.load(tmp_path / "out/onnxruntime-fp16")(feed)["logits"].dtype == np.float32


@pytest.mark.real
def test_pytorchs_int8_is_smaller_and_near(sweep, texts, tmp_path):
    results = all_ok(sweep(*texts, "backend=pytorch", "quantization=dynamic_int8", "profile=true"))
    plain, quantized = (result.metrics for result in results.values())
    assert quantized["model_size_mb"] < plain["model_size_mb"] / 2
    assert 0.95 < quantized["output_cosine"] < 1
    profile = tmp_path / "out/pytorch-dynamic_int8/profiling/kinds.csv"
    assert "quantized::linear_dynamic" in profile.read_text()


@pytest.mark.real
@pytest.mark.slow
def test_torch_compile_gives_the_same_outputs(sweep, texts):
    results = all_ok(sweep(*texts, "backend=pytorch", "optimization=compile", "input_shape=1x24"))
    assert results["pytorch-compile"].metrics["agreement"] == 1


@pytest.mark.real
def test_the_pipeline_scope_is_a_cohort_of_its_own(sweep, texts):
    overrides = "baseline=onnxruntime", "backend=openvino", "measure.scope=model,pipeline"
    results = all_ok(sweep(*texts, *overrides, "dynamic_dims=[[2,8],[2,24]]"))
    assert len(sweep.verdicts) == 4
    assert {result.cohort.scope for result in results.values()} == {"model", "pipeline"}


def test_scalars_and_odd_names_reach_every_backend(sweep, tmp_path):
    model = graph(
        "(float[N, 4] a, float s, int64[N] i) => (float[N, 4] y) "
        "{ g = Gather(table, i) \n m = Mul(a, s) \n y = Add(m, g) }",
        table=(3, 4),
    )
    model.graph.input[0].name = model.graph.node[1].input[0] = "net/in.put:0"
    model.graph.output[0].name = model.graph.node[2].output[0] = "net/out:0"
    onnx.save(model, tmp_path / "m.onnx")
    overrides = "backend=tvm,openvino", "input_shape='net/in.put:0:5,4'"
    results = all_ok(sweep(f"model.source={tmp_path}/m.onnx", *overrides))
    assert results["tvm"].cohort.input_shape == "net/in.put:0:5x4;s:scalar;i:5"
