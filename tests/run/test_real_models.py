"""Published models on public data: the scores that other tools get must come out here too."""

import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import infersweep
from infersweep.base.hardware import this_cpu

pytestmark = pytest.mark.real
BACKENDS = ("pytorch", "onnxruntime", "tvm")


def right(result):
    assert result.status == "ok", result.reason
    return round(result.metrics[result.scoring.metric] * result.scoring.examples)


def test_distilbert_on_sst2(sweep, data):
    results = sweep("experiment=demo", f"dataset.path={data}/sst2/dev.tsv")
    assert [right(results[name]) for name in BACKENDS] == [794] * 3
    assert right(results["onnxruntime-dynamic_int8"]) >= 785


def test_full_range_int8_is_judged_by_what_it_does_on_this_cpu(sweep, data):
    overrides = "model=distilbert_sst2", f"dataset.path={data}/sst2/dev.tsv"
    result = sweep(*overrides, "quantization=avx512_vnni")["onnxruntime-avx512_vnni"]
    if this_cpu().saturates_int8:
        assert not result.meets_goal
        assert "no VNNI" in result.reason
    else:
        assert right(result) >= 785


def test_resnet50_on_imagenet(sweep, data, tmp_path):
    overrides = f"dataset.path={data}/imagenet/val.csv", "dataset.limit=200"
    results = sweep("experiment=resnet50", *overrides)
    assert [right(results[name]) for name in BACKENDS] == [172] * 3
    for name in BACKENDS:
        words = "predict", tmp_path / "out" / name, data / "imagenet/kitten.jpg"
        answer = subprocess.check_output([sys.executable, "-m", "infersweep", *words])
        assert "cat" in json.loads(answer)[0]["label"]


@pytest.mark.slow
def test_roberta_on_squad2(sweep, data):
    overrides = "baseline=onnxruntime", f"dataset.path={data}/squad/dev_300.json"
    result = sweep("model=roberta_squad2", *overrides)["onnxruntime"]
    assert result.metrics["f1"] == pytest.approx(0.849, abs=0.01)


@pytest.mark.slow
def test_static_int8_keeps_resnet50_and_distilbert(sweep, data):
    common = "quantization=static_int8", "baseline=onnxruntime"
    images = (
        f"dataset.path={data}/imagenet/val.csv",
        f"calibration.path={data}/imagenet/calibration",
    )
    results = sweep(
        "model=resnet50", *common, *images, "dataset.limit=200", "backend=onnxruntime,openvino"
    )
    assert min(map(right, results.values())) >= 165  # near-equal recipes differ by a few rows
    texts = f"dataset.path={data}/sst2/dev.tsv", f"calibration.path={data}/sst2/train_500.tsv"
    results = sweep("model=distilbert_sst2", *common, *texts, folder="texts")
    assert right(results["onnxruntime-static_int8"]) >= 783


def test_minilm_on_sts(sweep, data):
    overrides = "baseline=onnxruntime", f"dataset.path={data}/stsb/stsb-en-dev.csv"
    result = sweep("model=minilm", *overrides)["onnxruntime"]
    assert result.metrics["spearman"] == pytest.approx(0.8672, abs=0.002)


@pytest.mark.parametrize("name", ["mnist-8", "shufflenet-v2-12-int8"])
def test_the_model_zoos_reference_outputs(sweep, data, tmp_path, name):
    (model,) = (data / "onnx" / name).glob("*.onnx")
    results = sweep(f"model.source={model}", "backend=onnxruntime,tvm")
    assert results["tvm"].status == ("ok" if name == "mnist-8" else "unsupported")
    for job in (job for job, result in results.items() if result.status == "ok"):
        predict = infersweep.load(tmp_path / "out" / job)
        for case in model.parent.glob("test_data_set_*"):
            given, expected = (
                onnx.numpy_helper.to_array(onnx.load_tensor(case / f"{end}_0.pb"))
                for end in ("input", "output")
            )
            (actual,) = predict({"arr_0": given}).values()
            assert actual.argmax() == expected.argmax()
            if name == "mnist-8":  # int8 arithmetic differs between CPUs
                np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


OPTIMUM = """
import sys
from optimum.onnxruntime import AutoQuantizationConfig, ORTQuantizer

quantizer = ORTQuantizer.from_pretrained(sys.argv[1], file_name="model.onnx")
for name in sys.argv[2:]:
    quantizer.quantize(getattr(AutoQuantizationConfig, name)(is_static=False), save_dir=name)
"""


def test_the_presets_compute_what_optimums_own_do(sweep, models, tmp_path):
    presets = ["arm64", "avx2", "avx512", "avx512_vnni"]
    sweep(f"model.source={models}/classifier", f"quantization=none,{','.join(presets)}")
    export = tmp_path / "out/onnxruntime/convert"
    (export / "config.json").write_bytes((models / "classifier/config.json").read_bytes())
    subprocess.run([sys.executable, "-c", OPTIMUM, export, *presets], cwd=tmp_path, check=True)
    ids = np.arange(5, 20)[None]
    feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    for name in presets:
        ours, theirs = (
            onnxruntime.InferenceSession(tmp_path / path).run(None, feed)
            for path in (
                f"out/onnxruntime-{name}/convert/model.onnx",
                f"{name}/model_quantized.onnx",
            )
        )
        np.testing.assert_array_equal(ours, theirs)
